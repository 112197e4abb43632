"""Paged attention for prompts, in Triton. A launch depends on the batch's extent alone, so a graph can replay it."""

from dataclasses import dataclass
from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.softmax import AttentionTile, attend_range, first_key
from model_engine.kv_cache.spec import PagedKV
from model_engine.runners.gpu import batch as layout
from model_engine.runners.gpu.batch import GpuBatch

_DECODES, _PROMPTS = tl.constexpr(layout.DECODES), tl.constexpr(layout.PROMPTS)


class PromptAttention(Protocol):
    """Triton's kernel, or a library."""

    def prompts(
        self, qkv: Tensor, batch: GpuBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        """Fill the rows of `out` that belong to the batch's prompts."""


@dataclass(frozen=True)
class TritonPrompts:
    """It takes any step, block size and window."""

    tile: AttentionTile
    deterministic: bool

    def __str__(self) -> str:
        return f"Triton {self.tile}"

    def prompts(
        self, qkv: Tensor, batch: GpuBatch, cache: PagedKV, layer: int, out: Tensor, window: int | None
    ) -> None:
        constants = self.tile.constants(cache.shape, qkv, window, self.deterministic)
        tokens_a_tile = constants["TILE_ROWS"] // constants["GROUP"]
        tiles = batch.launch_shape.prompt_tokens // tokens_a_tile + batch.launch_shape.prompts
        launch(
            _attend_prompts,
            (tiles * cache.shape.kv_heads,),
            *(qkv, cache.keys(layer), cache.values(layer), out),
            *(batch.counts, batch.positions, batch.query_starts, batch.table_starts, batch.block_tables),
            **constants,
        )


@triton.jit
def _attend_prompts(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    table_starts: tl.tensor,
    block_tables: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_RUN: tl.constexpr,  # elements from one head of the cache to the next
    WINDOW: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_DIMS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # a prompt's last has the most keys, so it is first
    prompts = tl.load(counts + _PROMPTS)
    row, tokens = _find_tile(query_starts, prompts, tile, TILE_ROWS // GROUP)
    if (prompts == 0) | (tokens <= 0):
        return
    row += tl.load(counts + _DECODES)

    lanes, dims = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_DIMS)[None, :]
    inside = (lanes // GROUP < tokens)[:, None] & (dims < HEAD_DIM)
    rows, heads = (row + lanes // GROUP).to(tl.int64), kv_head * GROUP + lanes % GROUP
    queries = tl.load(qkv + (rows * (KV_HEADS * (GROUP + 2)) + heads)[:, None] * HEAD_DIM + dims, inside, 0.0)
    first = tl.load(positions + row)
    at = first + tl.minimum(lanes // GROUP, tokens - 1)
    plain_end = (first + 1) // TILE_KEYS * TILE_KEYS
    _, total, sums = attend_range(
        queries, keys + kv_head * HEAD_RUN, values + kv_head * HEAD_RUN, block_tables + tl.load(table_starts + row),
        at, first_key(first, WINDOW, TILE_KEYS), plain_end if WINDOW is None else None, first + tokens,
        SCALE, KV_HEADS * HEAD_RUN, HEAD_DIM, BLOCK_SIZE, WINDOW, DETERMINISTIC, TILE_KEYS,
    )  # fmt: skip
    tl.store(out + (rows * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM + dims, sums / total[:, None], inside)


@triton.jit
def _find_tile(query_starts: tl.tensor, prompts: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """A tile's first row and its tokens. Prompt p's tiles start at query_starts[p] // TOKENS + p; some are empty."""
    low, high = tile * 0, prompts
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) // TOKENS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    start = tl.load(query_starts + low)
    row = start + (tile - start // TOKENS - low) * TOKENS
    return row, tl.minimum(tl.load(query_starts + low + 1) - row, TOKENS)
