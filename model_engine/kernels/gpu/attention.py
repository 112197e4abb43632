"""Paged attention in Triton.

A program takes one KV head and a tile of query rows. A row is a (token, query head) pair, so all the heads that share
the KV head read its keys once: with 4 such heads, a tile of 128 rows is 32 tokens. Decodes get a narrow tile of one
token. When they are too few to fill the GPU, or one is very long, its keys are split among several programs, and then
merged. A launch depends on the batch's extent alone, so a graph can replay it.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.device.batch import DeviceBatch
from model_engine.kernels.gpu.launch import launch
from model_engine.kv_cache import PagedKV

_MOST_SPLITS = 32
_SPARE_SPLITS = 8  # launched where the extent cannot tell how many will be needed; the rest return at once
_LONG_SHARE = tl.constexpr(4096)  # keys. One program on more would hold up the whole batch.
_PROGRAMS_A_PROCESSOR = 4
_LOG2_E = 1.4426950408889634


class PromptAttention(Protocol):
    def prompts(
        self, qkv: Tensor, batch: DeviceBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        """Fill the rows of `out` that belong to the batch's prompts."""


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may use


@dataclass(frozen=True)
class _Tile:
    rows: int
    keys: int
    warps: int
    stages: int


_WIDENING_TILE = _Tile(64, 32, 8, 3)  # for prompts over int8 KV, which passes through registers


class TritonAttention:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def decodes(
        self, qkv: Tensor, batch: DeviceBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        shape, rows = cache.shape, batch.extent.decodes
        heads, programs = out.shape[1] // shape.head_dim, rows * shape.kv_heads
        splits = min(_MOST_SPLITS, _PROGRAMS_A_PROCESSOR * self._gpu.processors // programs)
        may_be_long = batch.block_tables.shape[1] * shape.block_size > 2 * _LONG_SHARE.value
        if may_be_long or (batch.extent.padded and batch.extent.prompts):
            splits = max(splits, _SPARE_SPLITS)
        if splits <= 1:
            self._launch(qkv, batch, cache, layer, out, window, decodes=rows)
            return
        parts = torch.empty(rows, heads, splits, shape.head_dim, device=out.device)
        log_sums = torch.empty(rows, heads, splits, device=out.device)
        self._launch(qkv, batch, cache, layer, parts, window, decodes=rows, log_sums=log_sums)
        launch(
            _merge,
            (rows, heads),
            *(parts, log_sums, out, batch.counts, splits),
            HEAD_DIM=shape.head_dim,
            TILE_DIMS=triton.next_power_of_2(shape.head_dim),
            TILE_SPLITS=_MOST_SPLITS,
        )

    def prompts(
        self, qkv: Tensor, batch: DeviceBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        self._launch(qkv, batch, cache, layer, out, window)

    def _launch(
        self,
        qkv: Tensor,
        batch: DeviceBatch,
        cache: PagedKV,
        layer: int,
        out: Tensor,
        window: int | None,
        decodes: int = 0,
        log_sums: Tensor | None = None,
    ) -> None:
        shape = cache.shape
        group, dims = qkv.shape[1] // (shape.head_dim * shape.kv_heads) - 2, triton.next_power_of_2(shape.head_dim)
        tile = self._tile(max(16, dims) * qkv.dtype.itemsize, qkv.dtype == torch.float32, bool(decodes))
        if shape.dtype == torch.int8 and not decodes:
            tile = _WIDENING_TILE
        rows = max(tile.rows, triton.next_power_of_2(group))
        tiles = decodes or batch.extent.prompt_tokens // (rows // group) + batch.extent.prompts
        launch(
            _attend,
            (tiles * shape.kv_heads, 1 if log_sums is None else log_sums.shape[-1]),
            *(qkv, cache.keys(layer), cache.values(layer), out, log_sums),
            *(batch.counts, batch.positions, batch.query_starts, batch.block_tables, batch.block_tables.shape[1]),
            WANTED_TILES=_PROGRAMS_A_PROCESSOR * self._gpu.processors // shape.kv_heads,
            SCALE=shape.head_dim**-0.5 * _LOG2_E,
            KV_HEADS=shape.kv_heads,
            GROUP=group,
            HEAD_DIM=shape.head_dim,
            BLOCK_SIZE=shape.block_size,
            HEAD_RUN=shape.head_bytes // shape.dtype.itemsize,
            WINDOW=window,
            DECODE=bool(decodes),
            TILE_ROWS=rows,
            TILE_KEYS=tile.keys,
            TILE_DIMS=max(16, dims),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _tile(self, head_bytes: int, is_float32: bool, decode: bool) -> _Tile:
        """The tests compile these, and check that they fit in shared memory and spill no registers.

        Half of the stages go to the block table's lookup, so 3 prefetch one tile of keys and values, and 5 two.
        Decodes need only one, as several of their programs share a processor.
        """
        if is_float32:  # no tensor cores
            return _Tile(16, 16 if head_bytes > 512 else 32, 4, 1)
        keys = 64 if head_bytes <= 256 else 32
        if decode:
            return _Tile(16, keys, 4, 3)
        if self._gpu.shared_bytes < 150_000:
            return _Tile(64, 32, 4 if head_bytes <= 256 else 8, 3)
        return _Tile(128 if head_bytes <= 256 else 64, keys, 8, 5)


@triton.jit
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # [row, head, split, dim]
    log_sums: tl.tensor,  # [row, head, split], to base 2; None without splits
    counts: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    WANTED_TILES: tl.constexpr,  # that would fill the GPU
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_RUN: tl.constexpr,
    WINDOW: tl.constexpr,
    DECODE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    decodes, prompts = tl.load(counts + 2), tl.load(counts + 3)
    if DECODE:
        owner = tl.program_id(0) // KV_HEADS
        row = owner
        tokens = tl.minimum(decodes - row, 1)
    else:
        # A prompt's last tile has the most keys, so it starts first.
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
        owner, row, tokens = _find_tile(query_starts, prompts, tile, TILE_ROWS // GROUP)
        owner += decodes
        row += decodes
        tokens = tl.where(prompts > 0, tokens, 0)
    if tokens <= 0:
        return

    lanes, dims = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DIMS)[None, :]
    used = lanes // GROUP < tokens
    inside = used[:, None] & (dims < HEAD_DIM)
    rows, heads = (row + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    first = tl.load(positions + row)
    at = first + tl.minimum(lanes // GROUP, tokens - 1)

    begin, end = first * 0, first + tokens  # the keys that any row sees
    if WINDOW is not None:
        begin = tl.maximum(first + 1 - WINDOW, 0) // TILE_KEYS * TILE_KEYS
    if log_sums is not None:
        wanted = tl.maximum(WANTED_TILES // decodes, tl.cdiv(end - begin, _LONG_SHARE))
        share = tl.cdiv(end - begin, tl.minimum(wanted, tl.num_programs(1)) * TILE_KEYS) * TILE_KEYS
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)
        if begin >= end:
            tl.store(log_sums + _places(rows, heads, KV_HEADS * GROUP), float("-inf"), used)
            return

    queries = tl.load(qkv + (rows * (KV_HEADS * (GROUP + 2)) + heads)[:, None] * HEAD_DIM + dims, inside, 0.0)
    table = block_tables + owner * table_width
    keys += kv_head * HEAD_RUN
    values += kv_head * HEAD_RUN
    peak = tl.full([TILE_ROWS], -1e30, tl.float32)  # finite, as a row may see none of a tile's keys
    total = tl.zeros([TILE_ROWS], tl.float32)
    sums = tl.zeros([TILE_ROWS, TILE_DIMS], tl.float32)
    if not DECODE and WINDOW is None:  # the keys that every row sees need no mask
        begin = (first + 1) // TILE_KEYS * TILE_KEYS
        peak, total, sums = _sweep(
            queries, keys, values, table, at, 0, begin, peak, total, sums,
            SCALE, KV_HEADS, HEAD_DIM, BLOCK_SIZE, HEAD_RUN, WINDOW, TILE_KEYS, MASKED=False,
        )  # fmt: skip
    peak, total, sums = _sweep(
        queries, keys, values, table, at, begin, end, peak, total, sums,
        SCALE, KV_HEADS, HEAD_DIM, BLOCK_SIZE, HEAD_RUN, WINDOW, TILE_KEYS, MASKED=True,
    )  # fmt: skip

    places = _places(rows, heads, KV_HEADS * GROUP)
    tl.store(out + places[:, None] * HEAD_DIM + dims, sums / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + places, peak + tl.log2(total), used)


@triton.jit
def _places(rows: tl.tensor, heads: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """In [row, head, split]."""
    return (rows * HEADS + heads) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _find_tile(query_starts: tl.tensor, prompts: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """A tile's prompt, first row and tokens. Prompt p's start at query_starts[p] // TOKENS + p; some are empty."""
    low, high = tile * 0, prompts
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(query_starts + low)
    row = start + (tile - start // TOKENS - low) * TOKENS
    return low, row, tl.minimum(tl.load(query_starts + low + 1) - row, TOKENS)


@triton.jit
def _sweep(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    at: tl.tensor,  # each row's position
    begin: tl.tensor,
    end: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_RUN: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Carry a running softmax over the positions [begin, end). Slots past `end` may hold NaN, and are not read."""
    for start in range(begin, end, TILE_KEYS):
        seen = start + tl.arange(0, TILE_KEYS)
        known = seen < end if MASKED else tl.full([TILE_KEYS], True, tl.int1)
        heads = tl.load(table + seen // BLOCK_SIZE, known, 0).to(tl.int64) * (KV_HEADS * HEAD_RUN)
        tile_keys = _read(keys, heads, seen % BLOCK_SIZE, known, queries, HEAD_DIM, BLOCK_SIZE)
        scores = tl.dot(queries, tl.trans(tile_keys), input_precision="ieee") * SCALE
        if MASKED:
            behind = at[:, None] - seen[None, :]
            visible = behind >= 0
            if WINDOW is not None:
                visible = visible & (behind < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        tile_values = _read(values, heads, seen % BLOCK_SIZE, known, queries, HEAD_DIM, BLOCK_SIZE)
        sums = tl.dot(weights.to(tile_values.dtype), tile_values, sums * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, sums


@triton.jit
def _read(
    plane: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    known: tl.tensor,
    like: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """A tile of keys or values, with the width and the type of `like`."""
    dims = tl.arange(0, like.shape[1])[None, :]
    tile = tl.load(plane + (heads + slots * HEAD_DIM)[:, None] + dims, known[:, None] & (dims < HEAD_DIM), 0.0)
    if plane.dtype.element_ty == tl.int8:
        scales = (plane + BLOCK_SIZE * HEAD_DIM).to(tl.pointer_type(tl.int16)) + heads // 2 + slots
        tile = (
            tile.to(tl.float32) * (tl.load(scales, known, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)[:, None]
        )
    return tile.to(like.dtype)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE_DIMS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(counts + 2):
        return
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    each, dims = tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_DIMS)
    logs = tl.load(log_sums + place * splits + each, each < splits, float("-inf"))
    inside = (logs != float("-inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    attended = tl.load(parts + (place * splits + each)[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    tl.store(out + place * HEAD_DIM + dims, tl.sum(attended * weights[:, None], 0) / tl.sum(weights), dims < HEAD_DIM)
