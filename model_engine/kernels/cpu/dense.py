"""The kernels that treat each row alike: embedding, RMSNorm, and the linear layers with their activation.

Each does one work item of an op. `scratch` is the address of memory that belongs to the calling thread.
"""

import numpy as np

from model_engine.kernels.cpu.emit import BFLOAT16, PAIRS
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.tiles import LANES, LINEAR_ROWS, PANEL, STRIP, linear_tile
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
ROUND_NUMBERS = 4096  # likewise
_BAND_ROWS = 8 * LINEAR_ROWS  # a band of x stays in the second-level cache while the strips pass over it


def scratch_bytes(depth: int) -> int:
    return 4 * max(LINEAR_ROWS * STRIP, depth + WIDTH)


@kernel
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@kernel
def embed(op: Op, row: int, scratch: int) -> None:
    """A token's embedding is one column of a packed matrix, so a tied output layer needs no second copy."""
    token = ints_at(op.x)[row]
    column, size = token % PANEL, op.item_bytes
    if op.stored_as == BFLOAT16:
        column = column % LANES * 2 + column // LANES
    source = bytes_at(op.weight + (token // PANEL * op.width * PANEL + column) * size)
    for k in range(op.width):
        place = (k // 2 * 2 * PANEL + column + 1 - k % 2 if op.stored_as == PAIRS else k * PANEL) * size
        for part in range(size):
            bytes_at(scratch)[k * size + part] = source[place + part]
    stored_as = BFLOAT16 if op.stored_as == PAIRS else op.stored_as
    scale = splat(op.scale * floats_at(op.scales)[token] if op.scales else op.scale)
    for k in range(0, op.width, WIDTH):
        store_below(op.out + 4 * row * op.width, k, op.width, load_as(scratch, k, stored_as) * scale)


@kernel
def _normalise(x: int, weight: int, width: int, eps: float, out: int) -> None:
    squares = splat(0)
    for k in range(0, width, WIDTH):
        part = load_below(x, k, width)
        squares = fma(part, part, squares)
    scale = splat(1 / np.sqrt(np.float64(lane_sum(squares)) / width + eps))
    for k in range(0, width, WIDTH):
        store_below(out, k, width, load_below(x, k, width) * scale * load_below(weight, k, width))


@kernel
def rms_norm(op: Op, rows: int, item: int) -> None:
    for row in range(item * NORM_ROWS, min(rows, (item + 1) * NORM_ROWS)):
        x = op.x + 4 * op.width * (ints_at(op.picks)[row] if op.picks else row)
        _normalise(x, op.weight, op.width, op.eps, op.out + 4 * op.width * row)


@kernel
def norm_heads(op: Op, row: int) -> None:
    for start in range(0, op.width, op.head_dim):
        head = op.x + 4 * (row * op.depth + start)
        _normalise(head, op.weight + 4 * start, op.head_dim, op.eps, head)


@kernel
def add(op: Op, row: int) -> None:
    x, out = op.x + 4 * row * op.width, op.out + 4 * row * op.width
    for k in range(0, op.width, WIDTH):
        store_below(out, k, op.width, load_below(out, k, op.width) + load_below(x, k, op.width))


@kernel
def round_count(op: Op, rows: int) -> int:
    return rows * max(1, op.chosen) * op.depth


@kernel
def round_input(op: Op, rows: int, item: int) -> None:
    """To bfloat16, kept in pairs for a matrix of pairs and else as float32. `out` has room for whole vectors."""
    end = min(round_count(op, rows), (item + 1) * ROUND_NUMBERS)
    for i in range(item * ROUND_NUMBERS, end, WIDTH):
        if op.stored_as == PAIRS:
            store_pairs(op.out, i, load_below(op.x, i, end))
        else:
            store(op.out, i, rounded_to_bfloat16(load_below(op.x, i, end)))


@kernel
def linear_items(op: Op, rows: int) -> int:
    return (op.experts or ceil_div(rows, _BAND_ROWS)) * ceil_div(op.width, STRIP >> op.gated)


@kernel
def _band(op: Op, rows: int, band: int) -> tuple[int, int]:
    """Its first row and its end. In a stack of experts, a band is one expert's rows."""
    if op.experts:
        ends = ints_at(op.ends)
        return (np.int64(ends[band - 1]) if band else 0), np.int64(ends[band])  # type: ignore[return-value]
    tiles, bands = ceil_div(rows, LINEAR_ROWS), ceil_div(rows, _BAND_ROWS)
    return band * tiles // bands * LINEAR_ROWS, min(rows, (band + 1) * tiles // bands * LINEAR_ROWS)


@inlined_kernel
def linear(op: Op, rows: int, item: int, scratch: int) -> None:
    """One band of rows times one strip of columns. A gated strip is half gate and half up projection."""
    columns, strip_bytes = STRIP >> op.gated, STRIP * op.depth * op.item_bytes
    band, strip = divmod(item, ceil_div(op.width, columns))
    top, end = _band(op, rows, band)
    if top == end:
        return
    matrix_strip = item if op.experts else strip
    tiles, weights = ceil_div(end - top, LINEAR_ROWS), op.weight + matrix_strip * strip_bytes
    ahead_step = ceil_div(PANEL * op.item_bytes, tiles)
    for tile in range(tiles):
        row = top + tile * LINEAR_ROWS
        height = min(LINEAR_ROWS, end - row)
        for i in range(height):
            for j in range(0, columns, WIDTH):
                prefetch(op.out + 4 * ((row + i) * op.width + strip * columns + j))
        # Each tile prefetches its share of the next strip, so memory and arithmetic stay busy together.
        ahead = weights + strip_bytes + tile * strip_bytes // tiles
        linear_tile(height, op.x + 4 * row * op.depth, op.depth, weights, op.stored_as, scratch, ahead, ahead_step)
        for i in range(height):
            sums, out = scratch + 4 * i * STRIP, op.out + 4 * (row + i) * op.width
            if op.scales:
                for j in range(0, STRIP, WIDTH):
                    store(sums, j, load(sums, j) * load(op.scales, matrix_strip * STRIP + j))
            for j in range(0, min(columns, op.width - strip * columns), WIDTH):
                y = load(sums, j)
                if op.bias:
                    y = y + load(op.bias, strip * STRIP + j)
                if op.gated:
                    up = load(sums, columns + j)
                    if op.bias:
                        up = up + load(op.bias, strip * STRIP + columns + j)
                    steepened = y * (splat(1.5957691216) + splat(0.0713548163) * y * y) if op.gelu else y  # tanh GELU
                    y = y / (splat(1) + exp(splat(0) - steepened)) * up
                if op.add:
                    y = y + load_below(out, strip * columns + j, op.width)
                store_below(out, strip * columns + j, op.width, y)
