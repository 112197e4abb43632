"""A mixture of experts. The rows are sorted by expert on the device, so a step still fits in a CUDA graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch

_COLUMNS, _DEPTH = 64, 64
_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile


def sort_picks(picks: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The picks' flat indices in the order of their experts, and the bounds of each expert's in that order."""
    in_order, order = picks.flatten().sort()
    return order, torch.searchsorted(in_order, torch.arange(experts + 1, device=picks.device))


def product(x: Tensor, stack: Tensor, order: Tensor, bounds: Tensor, scales: Tensor | None = None) -> Tensor:
    """Each pick's row times its expert's matrix, of `stack` [expert, out, in]. `x` has a row a pick, or a token."""
    experts, width, depth = stack.shape
    out = x.new_empty(len(order), width)
    launch(
        _product,
        (triton.cdiv(width, _COLUMNS), experts),
        *(x, stack, scales, out, order, bounds),
        PICKS=len(order) // len(x),
        WIDTH=width,
        DEPTH=depth,
        ROWS=_FEW_ROWS if len(order) <= _FEW_ROWS * experts else _MANY_ROWS,
        COLUMNS=_COLUMNS,
        STEP=_DEPTH,
        num_warps=4,
        num_stages=3,
    )
    return out


@triton.jit
def _product(
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,  # of an int8 stack; else None
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    PICKS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    while first < end:
        places = first + tl.arange(0, ROWS)[:, None]
        picks = tl.load(order + places, places < end, 0)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, DEPTH, STEP):
            k = start + tl.arange(0, STEP)
            rows = tl.load(x + picks // PICKS * DEPTH + k[None, :], k[None, :] < DEPTH, 0.0)
            inside = (k[:, None] < DEPTH) & (columns < WIDTH)
            weights = tl.load(stack + (expert * WIDTH + columns) * DEPTH + k[:, None], inside, 0.0)
            sums = tl.dot(rows, weights.to(rows.dtype), sums, input_precision="ieee")
        if scales is not None:
            sums *= tl.load(scales + expert * WIDTH + columns, columns < WIDTH, 0.0)
        tl.store(out + picks * WIDTH + columns, sums, (places < end) & (columns < WIDTH))
        first += ROWS
