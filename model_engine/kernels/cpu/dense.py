"""The kernels that treat each row alike: embedding, RMSNorm, and the linear layers with their activation.

Each does one work item of an op. `scratch` is the address of memory that belongs to the calling thread.
"""

import numpy as np

from model_engine.kernels.cpu.emit import BFLOAT16, PAIRS
from model_engine.kernels.cpu.host import WIDENS_ONCE
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.tiles import LANES, PANEL, STRIP, TILE_COLUMNS, TILE_ROWS, linear_tile, widened_tile
from model_engine.kernels.cpu.vectors import (
    WIDTH,
    bytes_at,
    exp,
    floats_at,
    fma,
    inlined_kernel,
    ints_at,
    kernel,
    lane_sum,
    load,
    load_as,
    load_below,
    prefetch,
    rounded_to_bfloat16,
    splat,
    store,
    store_below,
    store_pairs,
)

NORM_ROWS = 8  # in one work item
ROUND_NUMBERS = 4096  # in one work item
# A band of this many rows of x stays in the second-level cache while the strips pass over it.
# A taller one spreads the cost of widening a strip over more rows.
_BAND_ROWS = (12 if WIDENS_ONCE else 8) * TILE_ROWS
# A slice of a strip, this deep and widened to float32, stays in the first-level cache while a band's tiles use it.
_SLICE_DEPTH = (24 << 10) // (4 * STRIP)

# tanh GELU is y * sigmoid(y * (A + B * y * y)), as SiLU is y * sigmoid(y).
_GELU_A = 1.5957691216
_GELU_B = 0.0713548163


def row_scratch_bytes(width: int) -> int:
    """Room for a row of `width` numbers."""
    return 4 * (width + WIDTH)


def linear_scratch_bytes(rows: int) -> int:
    """Room for a widened slice and a band's sums. An expert's band may have every row of the input."""
    return 4 * STRIP * (_SLICE_DEPTH + rows)


@kernel
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@kernel
def embed(op: Op, row: int, scratch: int) -> None:
    """A token's embedding is one column of a packed matrix, so a tied LM head needs no second copy."""
    token = ints_at(op.x)[row]
    size = op.item_bytes
    column = token % PANEL
    if op.stored_as == BFLOAT16:  # the two halves of a panel are interleaved
        column = column % LANES * 2 + column // LANES
    source = bytes_at(op.weight + (token // PANEL * op.width * PANEL + column) * size)
    for k in range(op.width):
        index = k // 2 * 2 * PANEL + column + 1 - k % 2 if op.stored_as == PAIRS else k * PANEL
        for byte in range(size):
            bytes_at(scratch)[k * size + byte] = source[index * size + byte]

    stored_as = BFLOAT16 if op.stored_as == PAIRS else op.stored_as
    scale = splat(op.scale * floats_at(op.scales)[token] if op.scales else op.scale)
    for k in range(0, op.width, WIDTH):
        store_below(op.out + 4 * row * op.width, k, op.width, load_as(scratch, k, stored_as) * scale)


@kernel
def _normalise(x: int, weight: int, width: int, eps: float, out: int) -> None:
    squares = splat(0)
    for k in range(0, width, WIDTH):
        values = load_below(x, k, width)
        squares = fma(values, values, squares)
    scale = splat(1 / np.sqrt(np.float64(lane_sum(squares)) / width + eps))
    for k in range(0, width, WIDTH):
        store_below(out, k, width, load_below(x, k, width) * scale * load_below(weight, k, width))


@kernel
def rms_norm(op: Op, rows: int, item: int) -> None:
    for row in range(item * NORM_ROWS, min(rows, (item + 1) * NORM_ROWS)):
        source_row = ints_at(op.indices)[row] if op.indices else row
        _normalise(op.x + 4 * op.width * source_row, op.weight, op.width, op.eps, op.out + 4 * op.width * row)


@kernel
def norm_heads(op: Op, row: int) -> None:
    for start in range(0, op.width, op.head_dim):
        head = op.x + 4 * (row * op.depth + start)
        _normalise(head, op.weight + 4 * start, op.head_dim, op.eps, head)


@kernel
def add(op: Op, row: int) -> None:
    x = op.x + 4 * row * op.width
    out = op.out + 4 * row * op.width
    for k in range(0, op.width, WIDTH):
        store_below(out, k, op.width, load_below(out, k, op.width) + load_below(x, k, op.width))


@kernel
def numbers_to_round(op: Op, rows: int) -> int:
    return rows * max(1, op.top_k) * op.depth


@kernel
def round_input(op: Op, rows: int, item: int) -> None:
    """Round to bfloat16: stored in pairs for a matrix of pairs, and otherwise as float32.

    `out` has room for whole vectors.
    """
    end = min(numbers_to_round(op, rows), (item + 1) * ROUND_NUMBERS)
    for i in range(item * ROUND_NUMBERS, end, WIDTH):
        if op.stored_as == PAIRS:
            store_pairs(op.out, i, load_below(op.x, i, end))
        else:
            store(op.out, i, rounded_to_bfloat16(load_below(op.x, i, end)))


@kernel
def linear_items(op: Op, rows: int) -> int:
    bands = op.experts or ceil_div(rows, _BAND_ROWS)
    strips = ceil_div(op.width, STRIP >> op.gated)
    return bands * strips


@kernel
def _band_rows(op: Op, rows: int, band: int) -> tuple[int, int]:
    """A band's first row and its end. In a stack of experts, a band is one expert's rows."""
    if op.experts:
        ends = ints_at(op.expert_ends)
        start = np.int64(ends[band - 1]) if band else 0
        return start, np.int64(ends[band])  # type: ignore[return-value]
    tiles = ceil_div(rows, TILE_ROWS)
    bands = ceil_div(rows, _BAND_ROWS)
    first_tile = band * tiles // bands
    end_tile = (band + 1) * tiles // bands
    return first_tile * TILE_ROWS, min(rows, end_tile * TILE_ROWS)


@kernel
def strip_bytes(op: Op) -> int:
    return STRIP * op.depth * op.item_bytes


@kernel
def _stored_strip(op: Op, item: int) -> int:
    """An item's strip, counted through the whole stack if there are experts."""
    return item if op.experts else item % ceil_div(op.width, STRIP >> op.gated)


@kernel
def weights_of(op: Op, item: int) -> int:
    """The address of an item's strip."""
    return op.weight + _stored_strip(op, item) * strip_bytes(op)


@inlined_kernel
def linear(op: Op, rows: int, item: int, next_weights: int, scratch: int) -> None:
    """One band of rows times one strip of columns. A gated strip is half gate and half up projection.

    Each tile prefetches its share of a strip from `next_weights`, so memory and arithmetic stay busy together.
    """
    band, strip = divmod(item, ceil_div(op.width, STRIP >> op.gated))
    first_row, end_row = _band_rows(op, rows, band)
    if first_row == end_row:
        return
    stored_strip = _stored_strip(op, item)
    prefetch_step = ceil_div(PANEL * op.item_bytes, ceil_div(end_row - first_row, TILE_ROWS))
    widens_once = WIDENS_ONCE and end_row - first_row >= TILE_ROWS
    slice_depth = _SLICE_DEPTH if widens_once else op.depth
    widened = scratch
    band_sums = widened + 4 * STRIP * _SLICE_DEPTH

    for k in range(0, op.depth, slice_depth):
        count = min(slice_depth, op.depth - k)
        is_last_slice = k + count == op.depth
        weights = op.weight + stored_strip * strip_bytes(op) + k * PANEL * op.item_bytes
        for row in range(first_row, end_row, TILE_ROWS):
            height = min(TILE_ROWS, end_row - row)
            x = op.x + 4 * (row * op.depth + k)
            sums = band_sums + 4 * STRIP * (row - first_row)
            if is_last_slice:
                _prefetch_output(op, row, height, strip)
            if widens_once and row > first_row:
                _widened_tiles(op, height, x, count, widened, sums, k > 0, next_weights, prefetch_step)
            else:
                linear_tile(
                    height, x, op.depth, count, weights, op.stored_as, widened, sums, k > 0, next_weights, prefetch_step
                )
            next_weights += count * (STRIP // PANEL) * prefetch_step
            if is_last_slice:
                for i in range(height):
                    _epilogue(op, sums + 4 * i * STRIP, op.out + 4 * (row + i) * op.width, strip, stored_strip)


@inlined_kernel
def _widened_tiles(
    op: Op, height: int, x: int, count: int, widened: int, sums: int, resume: bool, ahead: int, prefetch_step: int
) -> None:
    """As `linear_tile`, with the weights that it left in `widened`."""
    step = prefetch_step * (TILE_COLUMNS // PANEL)
    for group in range(STRIP // TILE_COLUMNS):
        weights = widened + 4 * group * count * TILE_COLUMNS
        out = sums + 4 * group * TILE_COLUMNS
        prefetch_from = ahead + group * count * step
        widened_tile(height, x, 4 * op.depth, count, weights, out, 4 * STRIP, WIDTH, resume, prefetch_from, step)


@kernel
def _prefetch_output(op: Op, first_row: int, height: int, strip: int) -> None:
    columns = STRIP >> op.gated
    for row in range(first_row, first_row + height):
        for j in range(0, columns, WIDTH):
            prefetch(op.out + 4 * (row * op.width + strip * columns + j))


@inlined_kernel
def _epilogue(op: Op, sums: int, out: int, strip: int, stored_strip: int) -> None:
    """Apply the int8 scales, the bias, the gate and the residual add to one row's sums, and store them."""
    columns = STRIP >> op.gated
    if op.scales:
        for j in range(0, STRIP, WIDTH):
            store(sums, j, load(sums, j) * load(op.scales, stored_strip * STRIP + j))
    for j in range(0, min(columns, op.width - strip * columns), WIDTH):
        y = load(sums, j)
        if op.bias:
            y = y + load(op.bias, strip * STRIP + j)
        if op.gated:
            up = load(sums, columns + j)
            if op.bias:
                up = up + load(op.bias, strip * STRIP + columns + j)
            sigmoid_input = y * (splat(_GELU_A) + splat(_GELU_B) * y * y) if op.gelu else y
            y = y / (splat(1) + exp(splat(0) - sigmoid_input)) * up
        if op.add:
            y = y + load_below(out, strip * columns + j, op.width)
        store_below(out, strip * columns + j, op.width, y)
