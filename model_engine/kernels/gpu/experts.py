"""A mixture of experts. The rows are sorted by expert on the device, so a step still fits in a CUDA graph.

A *pick* is one row's use of one expert. A row's picks are chosen and added up in one order, whatever the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.products import Dense, Tile, tile_product, tiles_for, tuned_size
from model_engine.kernels.gpu.tuner import Trial, Tuner
from model_engine.kernels.interface import Routing

_SUM_TILE = 1024


class Experts:
    """Runs a layer's experts, with the tiles that the tuner chose when that kind and size first came."""

    def __init__(self, gpu: Gpu, tuner: Tuner, *, deterministic: bool) -> None:
        self._gpu, self._tuner, self._deterministic = gpu, tuner, deterministic
        self._chosen: dict[tuple[str, int], Tile] = {}

    def mix(self, x: Tensor, routing: Routing, gate_up: Dense, down: Dense) -> None:
        shares, picks = route(routing)
        order, bounds = _sort_picks(picks, len(down.weight))
        gated = _multiply(x, gate_up, order, bounds, self._tile(gate_up, picks, x.dtype))
        results = _multiply(gated, down, order, bounds, self._tile(down, picks, x.dtype))
        grid = len(x), triton.cdiv(x.shape[1], _SUM_TILE)
        launch(_add_up_picks, grid, results, shares, x, CHOSEN=routing.top_k, WIDTH=x.shape[1], TILE=_SUM_TILE)

    def _tile(self, stack: Dense, picks: Tensor, dtype: torch.dtype) -> Tile:
        key = stack.kind, tuned_size(len(picks))
        if key not in self._chosen:
            self._chosen[key] = self._choose(stack, key[1], picks.shape[1], dtype)
        return self._chosen[key]

    def _choose(self, stack: Dense, rows: int, chosen: int, dtype: torch.dtype) -> Tile:
        (experts, _, depth), device = stack.weight.shape, stack.weight.device

        rows_an_expert = -(-rows * chosen // experts)
        tiles = tiles_for(rows_an_expert, stack, dtype, self._gpu, deterministic=self._deterministic)

        def prepare() -> Trial[Tile]:
            made_up = stack.made_up()
            x = torch.randn(rows if stack.gated else rows * chosen, depth, dtype=dtype, device=device)
            order, bounds = _sort_picks(torch.randint(experts, (rows, chosen), device=device), experts)

            def result(tile: Tile) -> Tensor:
                return _multiply(x, made_up, order, bounds, tile)

            return Trial(result, result(tiles[-1]), self._deterministic, result)

        return self._tuner.choose(f"{rows} rows by {chosen} of {stack.kind}", tiles, prepare)


def route(routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's shares and experts, both [rows, chosen]. Of equal router_logits, the lowest expert comes first."""
    router_logits = routing.router_logits
    shares = router_logits.new_empty(len(router_logits), routing.top_k, dtype=torch.float32)
    picks = router_logits.new_empty(len(router_logits), routing.top_k, dtype=torch.int64)
    launch(
        _route,
        (len(router_logits),),
        *(router_logits, shares, picks),
        EXPERTS=router_logits.shape[1],
        CHOSEN=routing.top_k,
        RENORMALISED=routing.renormalised,
        TILE=triton.next_power_of_2(router_logits.shape[1]),
        num_warps=1,
    )
    return shares, picks


def _sort_picks(picks: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The picks' flat indices in the order of their experts, and the bounds of each expert's in that order."""
    in_order, order = picks.flatten().sort()
    return order, torch.searchsorted(in_order, torch.arange(experts + 1, device=picks.device))


def _multiply(x: Tensor, stack: Dense, order: Tensor, bounds: Tensor, tile: Tile) -> Tensor:
    """Each pick's row times its expert's matrix. `x` has a row a pick, or a row a token."""
    out = x.new_empty(len(order), stack.width)
    launch(
        _expert_product,
        (tile.column_tiles(stack), len(stack.weight)),
        *(x, stack.weight, stack.scales, out, order, bounds, stack.width, x.shape[1]),
        PICKS=len(order) // len(x),
        **tile.constants(stack),
    )
    return out


@triton.jit
def _route(
    router_logits: tl.tensor,
    shares: tl.tensor,
    picks: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    logits = tl.load(router_logits + row * EXPERTS + experts, experts < EXPERTS, float("-inf")).to(tl.float32)
    weights = tl.exp(logits - tl.max(logits))
    # Negative for those that are taken or do not exist. A row that is not numbers still gets experts that exist.
    open_weights = tl.where(experts < EXPERTS, tl.where(weights == weights, weights, 0.0), -1.0)
    ranks = tl.full([TILE], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        best = tl.min(tl.where(open_weights == tl.max(open_weights), experts, TILE))
        ranks = tl.where(experts == best, rank, ranks)
        open_weights = tl.where(experts == best, -1.0, open_weights)
    taken = ranks < CHOSEN
    total = tl.sum(tl.where(taken, weights, 0.0) if RENORMALISED else weights)
    tl.store(shares + row * CHOSEN + ranks, weights / total, taken)
    tl.store(picks + row * CHOSEN + ranks, experts, taken)


@triton.jit
def _expert_product(
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,  # of an int8 stack; else None
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    PICKS: tl.constexpr,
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
    first, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    while first < end:
        places = first + tl.arange(0, ROWS)
        used = places < end
        picks = tl.load(order + places, used, 0)
        inputs = x + picks // PICKS * depth
        result = tile_product(inputs, used, stack, scales, None, columns, width, depth, GATED, GELU, STEP)
        tl.store(out + picks[:, None] * width + columns[None, :], result, used[:, None] & (columns < width)[None, :])
        first += ROWS


@triton.jit
def _add_up_picks(
    results: tl.tensor, shares: tl.tensor, out: tl.tensor, CHOSEN: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pick = row * CHOSEN + rank
        sums += tl.load(shares + pick) * tl.load(results + pick * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, sums, columns < WIDTH)
