"""A mixture of experts. The rows are sorted by expert on the device, so a step still fits in a CUDA graph.

An *assignment* is one row with one of its top k experts. A row's experts are selected and summed in
one order, whatever the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.matmul import GpuMatrix, MatmulTile, matmul_tile, tiles_for, tuned_size
from model_engine.kernels.gpu.tuner import Trial, Tuner
from model_engine.kernels.interface import Routing

_SUM_TILE = 1024


class FusedMoe:
    """Runs a layer's experts, with the tiles that the tuner chose when that kind and size first came."""

    def __init__(self, gpu: Gpu, tuner: Tuner, *, deterministic: bool) -> None:
        self._gpu = gpu
        self._tuner = tuner
        self._deterministic = deterministic
        self._chosen: dict[tuple[str, int], MatmulTile] = {}

    def forward(self, x: Tensor, routing: Routing, gate_up: GpuMatrix, down: GpuMatrix) -> None:
        topk_weights, topk_ids = select_experts(routing)
        order, bounds = _sort_by_expert(topk_ids, len(down.weight))
        gated = _grouped_matmul(x, gate_up, order, bounds, self._tile(gate_up, topk_ids, x.dtype))
        results = _grouped_matmul(gated, down, order, bounds, self._tile(down, topk_ids, x.dtype))
        grid = len(x), triton.cdiv(x.shape[1], _SUM_TILE)
        launch(_combine_experts, grid, results, topk_weights, x, TOP_K=routing.top_k, WIDTH=x.shape[1], TILE=_SUM_TILE)

    def _tile(self, stack: GpuMatrix, topk_ids: Tensor, dtype: torch.dtype) -> MatmulTile:
        rows = tuned_size(len(topk_ids))
        key = (stack.kind, rows)
        if key not in self._chosen:
            self._chosen[key] = self._choose(stack, rows, topk_ids.shape[1], dtype)
        return self._chosen[key]

    def _choose(self, stack: GpuMatrix, rows: int, top_k: int, dtype: torch.dtype) -> MatmulTile:
        experts, _, depth = stack.weight.shape
        device = stack.weight.device
        rows_per_expert = -(-rows * top_k // experts)
        tiles = tiles_for(rows_per_expert, stack, dtype, self._gpu, deterministic=self._deterministic)

        def prepare() -> Trial[MatmulTile]:
            random_stack = stack.with_random_weights()
            x = torch.randn(rows if stack.gated else rows * top_k, depth, dtype=dtype, device=device)
            order, bounds = _sort_by_expert(torch.randint(experts, (rows, top_k), device=device), experts)

            def result(tile: MatmulTile) -> Tensor:
                return _grouped_matmul(x, random_stack, order, bounds, tile)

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


def _sort_by_expert(topk_ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The assignments' flat indices sorted by expert, and where each expert's start and end in that order."""
    sorted_ids, order = topk_ids.flatten().sort()
    return order, torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=topk_ids.device))


def _grouped_matmul(x: Tensor, stack: GpuMatrix, order: Tensor, bounds: Tensor, tile: MatmulTile) -> Tensor:
    """Each assignment's row times its expert's matrix. `x` has a row for each assignment, or for each token."""
    out = x.new_empty(len(order), stack.width)
    launch(
        _expert_matmul,
        (tile.column_tiles(stack), len(stack.weight)),
        *(x, stack.weight, stack.scales, out, order, bounds, stack.width, x.shape[1]),
        ASSIGNMENTS_PER_ROW=len(order) // len(x),
        **tile.constants(stack),
    )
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
def _expert_matmul(
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,  # of an int8 stack; else None
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    first_output = expert * width * (2 if GATED else 1)
    stack += first_output * depth
    if scales is not None:
        scales += first_output
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.load(bounds + expert)
    end = tl.load(bounds + expert + 1)
    while first < end:
        sorted_indices = first + tl.arange(0, ROWS)
        row_mask = sorted_indices < end
        assignments = tl.load(order + sorted_indices, row_mask, 0)
        inputs = x + assignments // ASSIGNMENTS_PER_ROW * depth
        result = matmul_tile(inputs, row_mask, stack, scales, None, columns, width, depth, GATED, GELU, STEP)
        tl.store(
            out + assignments[:, None] * width + columns[None, :],
            result,
            row_mask[:, None] & (columns < width)[None, :],
        )
        first += ROWS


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
