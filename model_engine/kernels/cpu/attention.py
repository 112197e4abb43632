"""RoPE, the cache write, and paged attention that reads the blocks in place.

Prefill and decode are one kernel, and both read K and V back from the cache. A row's scores are all computed before
its softmax, and every sum runs in the order of absolute positions. Where a tile covers positions that a row may not
see, their weight is exactly 0, which leaves the row's sums unchanged.
"""

import numpy as np

from model_engine.kernels.cpu.dense import ceil_div
from model_engine.kernels.cpu.op import Op
from model_engine.kernels.cpu.tiles import ATTENTION_ROWS, score_tile, value_tile
from model_engine.kernels.cpu.vectors import (
    WIDTH,
    exp,
    floats_at,
    halves_at,
    ints_at,
    kernel,
    lane_max,
    lane_sum,
    load,
    load_below,
    maximum,
    prefetch,
    splat,
    store,
    store_as,
    store_below,
)

ROPE_ROWS = 16  # in one work item
_TOKENS = 8  # neighbouring tokens of a request that share one reading of its KV
_SPAN = 128  # positions whose values stay in the first-level cache while the tiles pass over them


def scratch_bytes(group: int, head_dim: int, positions: int) -> int:
    return 4 * _TOKENS * group * (2 * (head_dim + WIDTH) + positions + 4 * WIDTH)


@kernel
def _table_of(op: Op, row: int) -> int:
    return op.block_tables + 4 * ints_at(op.owners)[row] * op.table_width


@kernel
def _rotate(head: int, rope: int, half: int) -> None:
    for i in range(0, half, WIDTH):
        low, high = load_below(head, i, half), load_below(head + 4 * half, i, half)
        cos, sin = load_below(rope, i, half), load_below(rope + 4 * half, i, half)
        store_below(head, i, half, low * cos - high * sin)
        store_below(head + 4 * half, i, half, high * cos + low * sin)


@kernel
def _write(op: Op, head: int, target: int, stride: int, scratch: int) -> None:
    """Store a head's numbers in the cache's type, `stride` elements apart."""
    for i in range(0, op.head_dim, WIDTH):
        store_as(scratch, i, op.stored_as, load_below(head, i, op.head_dim))
    if op.item_bytes == 2:
        for i in range(op.head_dim):
            halves_at(target)[i * stride] = halves_at(scratch)[i]
    else:
        for i in range(op.head_dim):
            ints_at(target)[i * stride] = ints_at(scratch)[i]


@kernel
def rope_and_store(op: Op, rows: int, item: int, scratch: int) -> None:
    """Some rows of one KV head and of its query heads."""
    kv_head, part = divmod(item, ceil_div(rows, ROPE_ROWS))
    head_bytes = 4 * op.head_dim
    for row in range(part * ROPE_ROWS, min(rows, (part + 1) * ROPE_ROWS)):
        position = ints_at(op.positions)[row]
        qkv, rope = op.x + 4 * row * op.depth, op.weight + position * head_bytes
        for head in range(kv_head * op.group, (kv_head + 1) * op.group):
            _rotate(qkv + head * head_bytes, rope, op.head_dim // 2)
        key = qkv + (op.kv_heads * op.group + kv_head) * head_bytes
        _rotate(key, rope, op.head_dim // 2)

        index, slot = divmod(position, op.block_size)
        place = ints_at(_table_of(op, row))[index] * op.block_bytes
        place += kv_head * op.head_dim * op.block_size * op.item_bytes
        _write(op, key, op.keys + place + slot * op.item_bytes, op.block_size, scratch)
        _write(op, key + op.kv_heads * head_bytes, op.values + place + slot * op.head_dim * op.item_bytes, 1, scratch)


@kernel
def _starts_item(op: Op, row: int) -> bool:
    return (
        row == 0 or ints_at(op.owners)[row] != ints_at(op.owners)[row - 1] or ints_at(op.positions)[row] % _TOKENS == 0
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
def _score(
    op: Op, kv_head: int, table: int, start: int, length: int, height: int, queries: int, scores: int, stride: int
) -> None:
    head_bytes = op.head_dim * op.block_size * op.item_bytes
    keys, values = op.keys + kv_head * head_bytes, op.values + kv_head * head_bytes
    blocks = ceil_div(length, op.block_size)
    for index in range(start // op.block_size, blocks):
        place = ints_at(table)[index] * op.block_bytes
        following = ints_at(table)[min(index + 1, blocks - 1)] * op.block_bytes
        for line in range(0, head_bytes, 64):  # the hardware cannot guess where the next block lies
            prefetch(keys + following + line)
            prefetch(values + place + line)
        # A tile may run past the end of a block. The next block's scores, or the softmax, overwrite that part.
        first = index * op.block_size
        for slot in range(0, min(op.block_size, length - first), WIDTH):
            for top in range(0, height, ATTENTION_ROWS):
                score_tile(
                    min(ATTENTION_ROWS, height - top),
                    queries + 4 * top * op.head_dim,
                    op.head_dim,
                    keys + place + slot * op.item_bytes,
                    op.block_size,
                    op.stored_as,
                    scores + top * stride + 4 * (first + slot),
                    stride,
                )


@kernel
def _weigh(
    op: Op, kv_head: int, table: int, start: int, length: int, height: int, weights: int, stride: int, sums: int
) -> None:
    padded = ceil_div(op.head_dim, WIDTH) * WIDTH
    values = op.values + kv_head * op.head_dim * op.block_size * op.item_bytes
    for i in range(0, height * padded, WIDTH):
        store(sums, i, splat(0))
    span = ceil_div(_SPAN, op.block_size)
    for index in range(start // op.block_size, ceil_div(length, op.block_size), span):
        first = index * op.block_size
        for top in range(0, height, ATTENTION_ROWS):
            for column in range(0, op.head_dim, WIDTH):
                value_tile(
                    min(ATTENTION_ROWS, height - top),
                    weights + top * stride + 4 * first,
                    stride,
                    min(span * op.block_size, length - first),
                    values + column * op.item_bytes,
                    table + 4 * index,
                    op.block_bytes,
                    op.block_size,
                    op.head_dim,
                    op.stored_as,
                    sums + 4 * (top * padded + column),
                    4 * padded,
                )


@kernel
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

    window = op.window or length
    start = max(0, position + 1 - window) // op.block_size * op.block_size  # of the first block that a row sees

    scale = splat(1 / np.sqrt(head_dim))
    for i in range(height):
        query = op.x + 4 * ((row + i // op.group) * op.depth + (kv_head * op.group + i % op.group) * head_dim)
        for k in range(0, head_dim, WIDTH):
            store_below(queries + 4 * i * head_dim, k, head_dim, load_below(query, k, head_dim) * scale)
    _score(op, kv_head, _table_of(op, row), start, length, height, queries, scores, stride)
    totals = floats_at(queries)  # the queries are spent
    for i in range(height):
        seen = position + i // op.group + 1
        totals[i] = _softmax(scores + i * stride, start, seen - window, seen, length)
    _weigh(op, kv_head, _table_of(op, row), start, length, height, scores, stride, sums)
    for i in range(height):
        out = op.out + 4 * ((row + i // op.group) * op.width + (kv_head * op.group + i % op.group) * head_dim)
        for k in range(0, head_dim, WIDTH):
            store_below(out, k, head_dim, load(sums, i * padded + k) / splat(totals[i]))
