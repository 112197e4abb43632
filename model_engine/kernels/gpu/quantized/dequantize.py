"""Writes rows of a quantised matrix out in the activations' type: an embedding's, or a run of them for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.quantized.matrix import QuantizedMatrix
from model_engine.kernels.gpu.quantized.widening import PANEL_ROWS, widened_tile

_STEP = 256


def embed(ids: Tensor, table: QuantizedMatrix, out: Tensor) -> None:
    """out = table[ids]"""
    rows = out if table.input_order is None else out.new_empty(len(ids), table.depth)
    grid = len(ids), triton.cdiv(table.depth, _STEP)
    constants = {"CODE": table.code.value, "GROUP": table.group_size, "STEP": _STEP}
    launch(_embed, grid, table.kernel_weights, ids, rows, **constants)
    if table.input_order is not None:  # a padding column adds 0
        out.zero_().index_add_(1, table.input_order, rows)


def dequantize(matrix: QuantizedMatrix, half: int, first_row: int, out: Tensor) -> None:
    """Fill `out` from `first_row` of a matrix that is packed for widening. Half 1 is an up projection."""
    assert first_row % PANEL_ROWS.value == 0
    first_panel = half * triton.cdiv(matrix.width, PANEL_ROWS.value) + first_row // PANEL_ROWS.value
    grid = triton.cdiv(len(out), PANEL_ROWS.value), triton.cdiv(matrix.depth, _STEP)
    constants = {"CODE": matrix.code.value, "GROUP": matrix.group_size, "STEP": _STEP}
    launch(_dequantize, grid, matrix.kernel_weights, out, first_panel, len(out), **constants)


@triton.jit(do_not_specialize=["first_panel", "count"])
def _dequantize(
    weights: tl.tuple,
    out: tl.tensor,
    first_panel: tl.tensor,
    count: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * PANEL_ROWS + tl.arange(0, PANEL_ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)[None, :]
    values = _panel_values(weights, first_panel + tl.program_id(0), out.dtype.element_ty, CODE, GROUP, STEP)
    tl.store(out + rows * weights.depth + columns, values, (rows < count) & (columns < weights.depth))


@triton.jit
def _embed(
    weights: tl.tuple, ids: tl.tensor, out: tl.tensor, CODE: tl.constexpr, GROUP: tl.constexpr, STEP: tl.constexpr
) -> None:
    row = tl.load(ids + tl.program_id(0)).to(tl.int32)
    columns = tl.program_id(1) * STEP + tl.arange(0, STEP)
    inside = columns < weights.depth
    if weights.codes.dtype.element_ty == tl.int32:
        panel = _panel_values(weights, row // PANEL_ROWS, out.dtype.element_ty, CODE, GROUP, STEP)
        values = tl.sum(tl.where(tl.arange(0, PANEL_ROWS)[:, None] == row % PANEL_ROWS, panel, 0.0), 0)
    else:
        values = tl.load(weights.codes + row.to(tl.int64) * weights.depth + columns, inside, 0.0).to(tl.float32)
        if weights.group_scales is None:
            values *= tl.load(weights.row_scales + row)
        else:
            group_scales = weights.group_scales + row // weights.scale_rows * tl.cdiv(weights.depth, GROUP)
            values *= tl.load(group_scales + columns // GROUP, inside, 0.0)
    tl.store(out + tl.program_id(0).to(tl.int64) * weights.depth + columns, values, inside)


@triton.jit
def _panel_values(
    weights: tl.tuple,
    panel: tl.tensor,
    DTYPE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """float32 [16, STEP]: this program's columns of a panel, with all their scales."""
    panels = panel + tl.zeros([1], tl.int32)
    tile = widened_tile(weights, panels, panels >= 0, tl.program_id(1), DTYPE, CODE, GROUP, STEP)
    return tile.to(tl.float32) * tl.load(weights.row_scales + panel * PANEL_ROWS + tl.arange(0, PANEL_ROWS))[:, None]
