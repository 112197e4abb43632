"""A mixture of experts. The rows are sorted by expert on the device, so a step still fits in a CUDA graph.

A row's experts are selected and summed in one order, whatever the batch.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.assignments import Assignments, sort_by_expert
from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.linear import PackedMatrix, tuned_size
from model_engine.kernels.gpu.matmul import tiles_for
from model_engine.kernels.gpu.quantized.matrix import QuantizedMatrix
from model_engine.kernels.gpu.quantized.tiles import quantized_tiles
from model_engine.kernels.gpu.tuner import Trial, Tuner
from model_engine.kernels.interface import Routing

_SUM_TILE = 1024


class ExpertTile(Protocol):
    """One way to run the products of one kind of stack."""

    def grouped_matmul(self, x: Tensor, stack: Any, out: Tensor, assignments: Assignments) -> None: ...


class FusedMoe:
    """Runs a layer's experts, with the tiles that the tuner chose when that kind and size first came."""

    def __init__(self, gpu: Gpu, tuner: Tuner, *, deterministic: bool) -> None:
        self._gpu = gpu
        self._tuner = tuner
        self._deterministic = deterministic
        self._chosen: dict[tuple[str, int], ExpertTile] = {}

    def forward(self, x: Tensor, routing: Routing, gate_up: PackedMatrix, down: PackedMatrix) -> None:
        topk_weights, topk_ids = select_experts(routing)
        assignments = sort_by_expert(topk_ids, down.experts)
        gated = _grouped_matmul(x, gate_up, assignments, self._tile(gate_up, topk_ids, x.dtype))
        results = _grouped_matmul(gated, down, assignments, self._tile(down, topk_ids, x.dtype))
        grid = len(x), triton.cdiv(x.shape[1], _SUM_TILE)
        launch(_combine_experts, grid, results, topk_weights, x, TOP_K=routing.top_k, WIDTH=x.shape[1], TILE=_SUM_TILE)

    def _tile(self, stack: PackedMatrix, topk_ids: Tensor, dtype: torch.dtype) -> ExpertTile:
        rows = tuned_size(len(topk_ids))
        key = (stack.kind, rows)
        if key not in self._chosen:
            self._chosen[key] = self._choose(stack, rows, topk_ids.shape[1], dtype)
        return self._chosen[key]

    def _candidates(self, stack: PackedMatrix, rows_per_expert: int, dtype: torch.dtype) -> Sequence[ExpertTile]:
        if isinstance(stack, QuantizedMatrix):
            return quantized_tiles(rows_per_expert, stack, self._gpu, deterministic=self._deterministic)
        return tiles_for(rows_per_expert, dtype, self._gpu)

    def _choose(self, stack: PackedMatrix, rows: int, top_k: int, dtype: torch.dtype) -> ExpertTile:
        experts = stack.experts
        tiles = self._candidates(stack, -(-rows * top_k // experts), dtype)

        def prepare() -> Trial[ExpertTile]:
            random_stack = stack.with_random_weights()
            x = torch.randn(rows if stack.gated else rows * top_k, stack.inputs, dtype=dtype, device=stack.device)
            assignments = sort_by_expert(torch.randint(experts, (rows, top_k), device=stack.device), experts)

            def result(tile: ExpertTile) -> Tensor:
                return _grouped_matmul(x, random_stack, assignments, tile)

            return Trial(result, result(tiles[-1]), self._deterministic, result)

        return self._tuner.choose(f"{rows} rows by {top_k} of {stack.kind}", tiles, prepare)


def select_experts(routing: Routing) -> tuple[Tensor, Tensor]:
    """The weights and the ids of each row's experts, both [rows, top_k]. A tie goes to the lowest id."""
    router_logits = routing.router_logits
    topk_weights = router_logits.new_empty(len(router_logits), routing.top_k, dtype=torch.float32)
    topk_ids = router_logits.new_empty(len(router_logits), routing.top_k, dtype=torch.int64)
    launch(
        _select_experts,
        (len(router_logits),),
        *(router_logits, topk_weights, topk_ids),
        EXPERTS=router_logits.shape[1],
        TOP_K=routing.top_k,
        RENORMALISED=routing.renormalised,
        TILE=triton.next_power_of_2(router_logits.shape[1]),
        num_warps=1,
    )
    return topk_weights, topk_ids


def _grouped_matmul(x: Tensor, stack: PackedMatrix, assignments: Assignments, tile: ExpertTile) -> Tensor:
    """Each assignment's row times its expert's matrix. `x` has a row for each assignment, or for each token."""
    out = x.new_empty(len(assignments.order), stack.width)
    tile.grouped_matmul(x, stack, out, assignments)
    return out


@triton.jit
def _select_experts(
    router_logits: tl.tensor,
    topk_weights: tl.tensor,
    topk_ids: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    logits = tl.load(router_logits + row * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits))
    # An expert that is taken or does not exist is marked -1. A row of NaNs still gets experts that exist.
    remaining = tl.where(experts < EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    ranks = tl.full([TILE], TOP_K, tl.int32)
    for rank in range(TOP_K):
        best = tl.min(tl.where(remaining == tl.max(remaining), experts, TILE))
        ranks = tl.where(experts == best, rank, ranks)
        remaining = tl.where(experts == best, -1.0, remaining)
    taken = ranks < TOP_K
    total = tl.sum(tl.where(taken, weights, 0.0) if RENORMALISED else weights)
    tl.store(topk_weights + row * TOP_K + ranks, weights / total, taken)
    tl.store(topk_ids + row * TOP_K + ranks, experts, taken)


@triton.jit
def _combine_experts(
    results: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        assignment = row * TOP_K + rank
        weight = tl.load(topk_weights + assignment)
        sums += weight * tl.load(results + assignment * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)
