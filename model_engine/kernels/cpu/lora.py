"""Adds the products of LoRA adapters to a linear layer's output. model_engine/lora has the tiles and the layout.

A work item is one tile of rows and one projection. Each sum runs along its own lane in one order, so a row's bits do
not depend on the rows beside it. With few rows for each adapter, the time goes to reading the weights.
"""

from model_engine.kernels.cpu.emit import FLOAT16, FLOAT32, LINE_BYTES
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.vectors import (
    WIDTH,
    floats_at,
    fma,
    inlined_kernel,
    ints_at,
    kernel,
    load_as,
    load_below,
    prefetch,
    splat,
    store,
    store_below,
)
from model_engine.lora.matrix import RANK_BLOCK
from model_engine.lora.tiles import NO_ROW, TILE_ROWS, TILE_WIDTH
from serving_core.adapters.slots import BASE_SLOT

assert RANK_BLOCK == WIDTH, "a line of weights is one vector"
# The cache of compiled code goes by this package's text, and would miss a change elsewhere.
assert (BASE_SLOT, NO_ROW, TILE_ROWS, TILE_WIDTH) == (0, -1, 16, 17)

_ROWS_AT_ONCE = 4
_PAGE_BYTES = 4096
SCRATCH_BYTES = 4 * _ROWS_AT_ONCE * RANK_BLOCK

Rows = tuple[int, int, int, int]


@kernel
def count_items(op: Op) -> int:
    tiles = 0
    while ints_at(op.indices)[tiles * TILE_WIDTH] != BASE_SLOT:
        tiles += 1
    return tiles * op.num_parts


@kernel
def add_products(op: Op, rows: int, item: int, scratch: int) -> None:
    tile_index, part = divmod(item, op.num_parts)
    tile = ints_at(op.indices + 4 * tile_index * TILE_WIDTH)
    slot_index = tile[0] - 1
    entry = slot_index * op.num_parts + part
    scale = floats_at(op.scales)[entry]
    part_table = ints_at(op.part_table + 4 * 3 * part)
    lines = op.weight + slot_index * op.slot_bytes + part_table[0] * RANK_BLOCK * op.item_bytes
    out = op.out + 4 * part_table[1]
    width = part_table[2]
    starts_adapter = tile_index == 0 or ints_at(op.indices)[(tile_index - 1) * TILE_WIDTH] != tile[0]

    # The last layer's pass may end before the batch does.
    height = 0
    while height < TILE_ROWS and NO_ROW < tile[1 + height] < rows:
        height += 1

    for _ in range(ints_at(op.rank_blocks)[entry]):
        for first in range(1, 1 + height, _ROWS_AT_ONCE):
            # The last row stands in for those that are missing.
            second = min(first + 1, height)
            third = min(first + 2, height)
            fourth = min(first + 3, height)
            group = (tile[first], tile[second], tile[third], tile[fourth])
            # Constants take these choices out of the loops.
            if op.stored_as == FLOAT32:
                _add_rank_block(op, group, lines, FLOAT32, True, scale, out, width, scratch)
            elif first == 1 and starts_adapter:
                _add_rank_block(op, group, lines, FLOAT16, True, scale, out, width, scratch)
            else:
                _add_rank_block(op, group, lines, FLOAT16, False, scale, out, width, scratch)
        lines += op.rank_block_bytes


@inlined_kernel
def _prefetch_ahead(address: int) -> None:
    """Prefetch a cache line of the next two pages, in turns. A core reads two pages at once faster than one."""
    turn = (address & (2 * _PAGE_BYTES - 1)) // LINE_BYTES
    next_pages = (address & -2 * _PAGE_BYTES) + 2 * _PAGE_BYTES
    prefetch(next_pages + (turn & 1) * _PAGE_BYTES + (turn >> 1) * LINE_BYTES)


@inlined_kernel
def _add_rank_block(
    op: Op, group: Rows, lines: int, stored_as: int, prefetches: bool, scale: float, out: int, width: int, scratch: int
) -> None:
    """out[group] += scale * (x[group] Aᵀ) Bᵀ. The first product is kept in `scratch`.

    Prefetching slows the rows that find the weights in the cache.
    """
    line_bytes = RANK_BLOCK * op.item_bytes
    x0 = floats_at(op.x + 4 * op.depth * group[0])
    x1 = floats_at(op.x + 4 * op.depth * group[1])
    x2 = floats_at(op.x + 4 * op.depth * group[2])
    x3 = floats_at(op.x + 4 * op.depth * group[3])
    sum0 = sum1 = sum2 = sum3 = splat(0)
    for k in range(op.depth):
        if prefetches:
            _prefetch_ahead(lines + k * line_bytes)
        line = load_as(lines, k * RANK_BLOCK, stored_as)
        sum0 = fma(splat(x0[k]), line, sum0)
        sum1 = fma(splat(x1[k]), line, sum1)
        sum2 = fma(splat(x2[k]), line, sum2)
        sum3 = fma(splat(x3[k]), line, sum3)
    store(scratch, 0, sum0)
    store(scratch, RANK_BLOCK, sum1)
    store(scratch, 2 * RANK_BLOCK, sum2)
    store(scratch, 3 * RANK_BLOCK, sum3)

    shrunk = floats_at(scratch)
    out0 = out + 4 * op.width * group[0]
    out1 = out + 4 * op.width * group[1]
    out2 = out + 4 * op.width * group[2]
    out3 = out + 4 * op.width * group[3]
    for j in range(0, width, WIDTH):
        b_lines = lines + (op.depth + j) * line_bytes
        sum0 = sum1 = sum2 = sum3 = splat(0)
        for r in range(RANK_BLOCK):
            if prefetches:
                _prefetch_ahead(b_lines + r * line_bytes)
            line = load_as(b_lines, r * RANK_BLOCK, stored_as)
            sum0 = fma(splat(shrunk[r]), line, sum0)
            sum1 = fma(splat(shrunk[RANK_BLOCK + r]), line, sum1)
            sum2 = fma(splat(shrunk[2 * RANK_BLOCK + r]), line, sum2)
            sum3 = fma(splat(shrunk[3 * RANK_BLOCK + r]), line, sum3)
        # All are loaded before any is stored, as a row may be there twice.
        sum0 = fma(sum0, splat(scale), load_below(out0, j, width))
        sum1 = fma(sum1, splat(scale), load_below(out1, j, width))
        sum2 = fma(sum2, splat(scale), load_below(out2, j, width))
        sum3 = fma(sum3, splat(scale), load_below(out3, j, width))
        store_below(out0, j, width, sum0)
        store_below(out1, j, width, sum1)
        store_below(out2, j, width, sum2)
        store_below(out3, j, width, sum3)
