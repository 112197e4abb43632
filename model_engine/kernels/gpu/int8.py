"""Matrix products on int8 weights.

A few rows are bound by reading the weights, so a kernel widens them in registers. Many rows are bound by arithmetic, so
the matrix is widened into a temporary for cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from model_engine.kernels.gpu.launch import launch

_MOST_ROWS = 256  # for the kernel. With the default seats, the output layer is thus never widened.
_FEW_ROWS, _MANY_ROWS = 16, 64  # in a tile
_COLUMNS, _STEP = 32, 128  # narrow tiles, so that a matrix of 4,096 outputs has a program for each processor


def product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """x (weight * scales)ᵀ + bias"""
    (width, depth), rows = weight.shape, len(x)
    out = x.new_empty(rows, width) if out is None else out
    if rows > _MOST_ROWS:
        return out.copy_(functional.linear(x, torch.mul(weight, scales[:, None], out=x.new_empty(width, depth)), bias))
    tile_rows = _FEW_ROWS if rows <= _FEW_ROWS else _MANY_ROWS
    launch(
        _int8_product,
        (triton.cdiv(rows, tile_rows), triton.cdiv(width, _COLUMNS)),
        *(x, weight, scales, bias, out, rows),
        WIDTH=width,
        DEPTH=depth,
        ROWS=tile_rows,
        COLUMNS=_COLUMNS,
        STEP=_STEP,
        num_warps=4,
        num_stages=4,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _int8_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        inputs = tl.load(x + rows * DEPTH + k[None, :], (rows < count) & (k[None, :] < DEPTH), 0.0)
        weights = tl.load(weight + columns * DEPTH + k[:, None], (k[:, None] < DEPTH) & (columns < WIDTH), 0)
        sums = tl.dot(inputs, weights.to(inputs.dtype), sums, input_precision="ieee")
    sums *= tl.load(scales + columns, columns < WIDTH, 0.0)
    if bias is not None:
        sums += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, sums, (rows < count) & (columns < WIDTH))
