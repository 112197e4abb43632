"""RoPE, the cache write, and paged attention that reads the blocks in place.

Prefill and decode are one kernel, and both read K and V back from the cache. A row's scores are all computed before
its softmax, and every sum runs in the order of absolute positions. Where a tile covers positions that a row may not
see, their weight is exactly 0, which leaves the row's sums unchanged.
"""

from typing import Any

import numpy as np

from model_engine.kernels.cpu.dense import ceil_div
from model_engine.kernels.cpu.emit import BFLOAT16, INT8
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.tiles import ATTENTION_ROWS, score_tile, value_tile
from model_engine.kernels.cpu.vectors import (
    WIDTH,
    bytes_at,
    exp,
    floats_at,
    halves_at,
    inlined_kernel,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    load,
    load_as,
    load_below,
    longs_at,
    maximum,
    prefetch,
    splat,
    store,
    store_as,
    store_below,
)
from model_engine.quantization.int8 import LARGEST, LEAST_SCALE

ROPE_ROWS = 16  # in one work item
_TOKENS = 8  # neighbouring tokens of a request that share one reading of its KV
_SPAN = 128  # positions whose values stay in the first-level cache while the tiles pass over them
_AHEAD = 8  # blocks. The hardware cannot guess where the next ones lie, so the tiles prefetch them as they compute.


def scratch_bytes(group: int, head_dim: int, positions: int) -> int:
    row = positions + 4 * WIDTH
    return 4 * (_TOKENS * group * (2 * (head_dim + WIDTH) + row) + 2 * row) + 8 * (2 * positions + _AHEAD)


@kernel
def _table_of(op: Op, row: int) -> int:
    return op.block_tables + 4 * ints_at(op.seq_index)[row] * op.table_width


@kernel
def _rotate(head: int, rope: int, half: int) -> None:
    for i in range(0, half, WIDTH):
        low, high = load_below(head, i, half), load_below(head + 4 * half, i, half)
        cos, sin = load_below(rope, i, half), load_below(rope + 4 * half, i, half)
        store_below(head, i, half, low * cos - high * sin)
        store_below(head + 4 * half, i, half, high * cos + low * sin)


@kernel
def _scale_of(op: Op, head: int, target: int, scratch: int) -> float:
    """As in model_engine/quantization/int8.py. It is stored at `target`."""
    peaks, flaws = splat(0), splat(0)
    for i in range(0, op.head_dim, WIDTH):
        x = load_below(head, i, op.head_dim)
        peaks, flaws = maximum(maximum(x, splat(0) - x), peaks), flaws + x * splat(0)
    scale = max(lane_max(peaks) / np.float32(LARGEST), np.float32(LEAST_SCALE)) if lane_sum(flaws) == 0 else np.nan
    store_as(scratch, 0, BFLOAT16, splat(scale))
    halves_at(target)[0] = halves_at(scratch)[0]
    return lane_max(load_as(scratch, 0, BFLOAT16))


@kernel
def _spread(source: Any, target: Any, start: int, end: int, stride: int) -> None:
    for i in range(start, end):
        target[i * stride] = source[i]


@kernel
def _write(op: Op, head: int, place: int, slot: int, slot_stride: int, stride: int, scratch: int) -> None:
    """Store a head's numbers in the cache's type, in the block at `place`. The strides are in elements."""
    scale, target = splat(1), place + slot * slot_stride * op.item_bytes
    if op.stored_as == INT8:
        scale = splat(_scale_of(op, head, place + op.head_dim * op.block_size + 2 * slot, scratch))
    whole = op.head_dim - op.head_dim % WIDTH if stride == 1 else 0
    for i in range(0, op.head_dim, WIDTH):
        x = load_below(head, i, op.head_dim)
        store_as(target if i < whole else scratch, i, op.stored_as, x / scale if op.stored_as == INT8 else x)
    if op.item_bytes == 1:
        _spread(bytes_at(scratch), bytes_at(target), whole, op.head_dim, stride)
    elif op.item_bytes == 2:
        _spread(halves_at(scratch), halves_at(target), whole, op.head_dim, stride)
    else:
        _spread(ints_at(scratch), ints_at(target), whole, op.head_dim, stride)


@kernel
def rope_and_store(op: Op, rows: int, item: int, scratch: int) -> None:
    """Some rows of one KV head and of its query heads."""
    part, kv_head = divmod(item, op.kv_heads)
    head_bytes = 4 * op.head_dim
    for row in range(part * ROPE_ROWS, min(rows, (part + 1) * ROPE_ROWS)):
        position = ints_at(op.positions)[row]
        qkv, rope = op.x + 4 * row * op.depth, op.weight + position * head_bytes
        for head in range(kv_head * op.group, (kv_head + 1) * op.group):
            _rotate(qkv + head * head_bytes, rope, op.head_dim // 2)
        key = qkv + (op.kv_heads * op.group + kv_head) * head_bytes
        _rotate(key, rope, op.head_dim // 2)

        index, slot = divmod(position, op.block_size)
        place = ints_at(_table_of(op, row))[index] * op.block_bytes + kv_head * op.head_bytes
        _write(op, key, op.keys + place, slot, 1, op.block_size, scratch)
        _write(op, key + op.kv_heads * head_bytes, op.values + place, slot, op.head_dim, 1, scratch)


@kernel
def _starts_item(op: Op, row: int) -> bool:
    return (
        row == 0
        or ints_at(op.seq_index)[row] != ints_at(op.seq_index)[row - 1]
        or ints_at(op.positions)[row] % _TOKENS == 0
    )


@kernel
def _softmax(scores: int, start: int, hidden: int, seen: int, length: int) -> float:
    """Turn the scores from `hidden` to `seen` into unnormalised weights, and return their sum.

    The others from `start` to `length` become zero.
    """
    start -= start % WIDTH  # a position always falls in the same lane
    for i in range(start, hidden):
        floats_at(scores)[i] = -np.inf
    for i in range(seen, ceil_div(length, WIDTH) * WIDTH):
        floats_at(scores)[i] = -np.inf
    peaks = splat(-np.inf)
    for i in range(start, length, WIDTH):
        peaks = maximum(load(scores, i), peaks)
    peak, totals = splat(lane_max(peaks)), splat(0)
    for i in range(start, length, WIDTH):
        weights = exp(load(scores, i) - peak)
        store(scores, i, weights)
        totals = totals + weights
    return lane_sum(totals)


@kernel
def _first_block(op: Op, row: int) -> int:
    return max(0, ints_at(op.positions)[row] + 1 - op.window) // op.block_size if op.window else 0


@kernel
def _list_blocks(op: Op, kv_head: int, row: int, count: int, next_row: int, listed: int) -> None:
    """Addresses in the order of reading: `count` blocks' keys, their values, and the first keys of `next_row`."""
    table, addresses = ints_at(_table_of(op, row) + 4 * _first_block(op, row)), longs_at(listed)
    for i in range(count):
        place = table[i] * op.block_bytes + kv_head * op.head_bytes
        addresses[i], addresses[count + i] = op.keys + place, op.values + place
    table, first = ints_at(_table_of(op, next_row)), _first_block(op, next_row)
    for i in range(_AHEAD):
        block = table[min(first + i, ints_at(op.positions)[next_row] // op.block_size)]
        addresses[2 * count + i] = op.keys + block * op.block_bytes + kv_head * op.head_bytes


@kernel
def _rescale(op: Op, blocks: int, start: int, length: int, height: int, rows: int, stride: int, scales: int) -> None:
    """Multiply each position's scores or weights by the scale of its int8 key or value."""
    for index in range(ceil_div(length - start, op.block_size)):
        source = longs_at(blocks)[index] + op.head_dim * op.block_size
        for slot in range(0, op.block_size, WIDTH):
            store(scales, index * op.block_size + slot, load_as(source, slot, BFLOAT16))
    for row in range(height):
        own = rows + row * stride + 4 * start
        for i in range(0, length - start, WIDTH):
            store_below(own, i, length - start, load(own, i) * load(scales, i))


@inlined_kernel
def _score(op: Op, blocks: int, start: int, length: int, height: int, queries: int, scores: int, stride: int) -> None:
    for index in range(ceil_div(length - start, op.block_size)):
        # A tile may run past the end of a block. The next block's scores, or the softmax, overwrite that part.
        first, ahead = start + index * op.block_size, longs_at(blocks)[index + _AHEAD]
        prefetch(ahead + op.head_bytes - 1)  # its scales
        for slot in range(0, min(op.block_size, length - first), WIDTH):
            for top in range(0, height, ATTENTION_ROWS):
                score_tile(
                    min(ATTENTION_ROWS, height - top),
                    queries + 4 * top * op.head_dim,
                    op.head_dim,
                    longs_at(blocks)[index] + slot * op.item_bytes,
                    op.block_size,
                    op.stored_as,
                    scores + top * stride + 4 * (first + slot),
                    stride,
                    ahead + slot * op.head_dim * op.item_bytes,
                )


@inlined_kernel
def _weigh(op: Op, blocks: int, start: int, length: int, height: int, weights: int, stride: int, sums: int) -> None:
    padded = ceil_div(op.head_dim, WIDTH) * WIDTH
    for i in range(0, height * padded, WIDTH):
        store(sums, i, splat(0))
    span = ceil_div(_SPAN, op.block_size)
    for index in range(0, ceil_div(length - start, op.block_size), span):
        first = start + index * op.block_size
        for top in range(0, height, ATTENTION_ROWS):
            for column in range(0, op.head_dim, WIDTH):
                value_tile(
                    min(ATTENTION_ROWS, height - top),
                    weights + top * stride + 4 * first,
                    stride,
                    min(span * op.block_size, length - first),
                    blocks + 8 * index,
                    column,
                    op.block_size,
                    op.head_dim,
                    op.stored_as,
                    sums + 4 * (top * padded + column),
                    4 * padded,
                    blocks + 8 * (index + _AHEAD),
                )


@inlined_kernel
def attend(op: Op, rows: int, item: int, scratch: int) -> None:
    """One KV head, for the run of tokens that starts at a row. For a row inside a run there is nothing to do."""
    kv_head, row = divmod(item, rows)
    if not _starts_item(op, row):
        return
    tokens = 1
    while row + tokens < rows and not _starts_item(op, row + tokens):
        tokens += 1
    position, head_dim = ints_at(op.positions)[row], op.head_dim
    height, length = tokens * op.group, position + tokens  # a tile's row is one query head of one token
    padded = ceil_div(head_dim, WIDTH) * WIDTH
    stride = 4 * WIDTH * (ceil_div(length, WIDTH) + 1 | 1)  # an odd number of cache lines, so that rows do not collide
    queries, sums, scores = scratch, scratch + 4 * height * padded, scratch + 8 * height * padded
    scales, window = scores + height * stride, op.window or length
    start = _first_block(op, row) * op.block_size
    count, keys = ceil_div(length - start, op.block_size), scales + 8 * (length + op.block_size + WIDTH >> 1)
    values = keys + 8 * count
    _list_blocks(op, kv_head, row, count, min(row + tokens, rows - 1), keys)

    scale = splat(1 / np.sqrt(head_dim))
    for i in range(height):
        query = op.x + 4 * ((row + i // op.group) * op.depth + (kv_head * op.group + i % op.group) * head_dim)
        for k in range(0, head_dim, WIDTH):
            store_below(queries + 4 * i * head_dim, k, head_dim, load_below(query, k, head_dim) * scale)
    _score(op, keys, start, length, height, queries, scores, stride)
    if op.stored_as == INT8:
        _rescale(op, keys, start, length, height, scores, stride, scales)
    totals = floats_at(queries)  # the queries are spent
    for i in range(height):
        seen = position + i // op.group + 1
        totals[i] = _softmax(scores + i * stride, start, seen - window, seen, length)
    if op.stored_as == INT8:
        _rescale(op, values, start, length, height, scores, stride, scales)
    _weigh(op, values, start, length, height, scores, stride, sums)
    for i in range(height):
        out = op.out + 4 * ((row + i // op.group) * op.width + (kv_head * op.group + i % op.group) * head_dim)
        for k in range(0, head_dim, WIDTH):
            store_below(out, k, head_dim, load(sums, i * padded + k) / splat(totals[i]))
