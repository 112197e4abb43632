"""The fused kernels between a layer's matrix products. Each computes in float32 and rounds once."""

import triton
import triton.language as tl
from torch import Tensor

from model_engine.device.batch import DeviceBatch
from model_engine.kernels.gpu.launch import launch
from model_engine.kv_cache import PagedKV

_ACTIVATION_TILE = 2048


def add_rms_norm(
    x: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, picks: Tensor | None = None
) -> None:
    """x += delta, if there is one; then out = the norm of each row of `x`, or of `x[picks]`."""
    tile = triton.next_power_of_2(x.shape[1])
    warps = min(16, max(1, tile // 512))
    launch(_add_rms_norm, (len(out),), x, delta, weight, picks, out, eps, WIDTH=x.shape[1], TILE=tile, num_warps=warps)


def gate_and_multiply(gate_up: Tensor, out: Tensor, gelu: bool = False) -> None:
    grid = len(out), triton.cdiv(out.shape[1], _ACTIVATION_TILE)
    launch(_gate_and_multiply, grid, gate_up, out, WIDTH=out.shape[1], TILE=_ACTIVATION_TILE, GELU=gelu, num_warps=8)


def norm_heads(qkv: Tensor, weights: Tensor, eps: float) -> None:
    heads, head_dim = weights.shape
    sizes = {"WIDTH": qkv.shape[1], "HEAD_DIM": head_dim, "TILE": triton.next_power_of_2(head_dim)}
    launch(_norm_heads, (len(qkv), heads), qkv, weights, eps, **sizes, num_warps=1)


def rope_and_store(qkv: Tensor, rope: Tensor, batch: DeviceBatch, cache: PagedKV, layer: int) -> None:
    shape = cache.shape
    heads = qkv.shape[1] // shape.head_dim - 2 * shape.kv_heads
    launch(
        _rope_and_store,
        (len(qkv),),
        *(qkv, rope, cache.keys(layer), cache.values(layer)),
        *(batch.counts, batch.positions, batch.owners, batch.block_tables, batch.block_tables.shape[1]),
        HEADS=heads,
        KV_HEADS=shape.kv_heads,
        HALF=shape.head_dim // 2,
        BLOCK_SIZE=shape.block_size,
        TILE_HEADS=triton.next_power_of_2(heads),
        TILE_KV_HEADS=triton.next_power_of_2(shape.kv_heads),
        TILE_HALF=triton.next_power_of_2(shape.head_dim // 2),
        num_warps=8,
    )


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    picks: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source = row if picks is None else tl.load(picks + row).to(tl.int64)
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    scale = tl.load(weight + columns, inside, 0.0)
    values = tl.load(x + source * WIDTH + columns, inside, 0.0).to(tl.float32)
    if delta is not None:
        values += tl.load(delta + source * WIDTH + columns, inside, 0.0).to(tl.float32)
        tl.store(x + source * WIDTH + columns, values, inside)
    normed = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, normed * scale, inside)


@triton.jit
def _gate_and_multiply(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, GELU: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up + 2 * row * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    steepened = gate * (1.5957691216 + 0.0713548163 * gate * gate) if GELU else gate  # tanh GELU, as a sigmoid
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(steepened) * up, inside)


@triton.jit
def _norm_heads(
    qkv: tl.tensor, weights: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, TILE: tl.constexpr
) -> None:
    dims = tl.arange(0, TILE)
    places, row = tl.program_id(1) * HEAD_DIM + dims, qkv + tl.program_id(0).to(tl.int64) * WIDTH
    values = tl.load(row + places, dims < HEAD_DIM, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / HEAD_DIM + eps)
    tl.store(row + places, normed * tl.load(weights + places, dims < HEAD_DIM, 0.0), dims < HEAD_DIM)


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    rope: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    owners: tl.tensor,
    block_tables: tl.tensor,
    table_width: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KV_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if row >= tl.load(counts):
        return
    position = tl.load(positions + row).to(tl.int64)
    block = tl.load(block_tables + tl.load(owners + row) * table_width + position // BLOCK_SIZE).to(tl.int64)
    dims = tl.arange(0, TILE_HALF)[None, :]
    cos = tl.load(rope + 2 * position * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(rope + (2 * position + 1) * HALF + dims, dims < HALF, 0.0)
    start = qkv + row * ((HEADS + 2 * KV_HEADS) * 2 * HALF)

    heads = tl.arange(0, TILE_HEADS)[:, None]
    queries = start + heads * 2 * HALF + dims
    _rotate(queries, queries, (heads < HEADS) & (dims < HALF), cos, sin, HALF)

    kv_heads = tl.arange(0, TILE_KV_HEADS)[:, None]
    inside = (kv_heads < KV_HEADS) & (dims < HALF)
    slots = ((block * KV_HEADS + kv_heads) * BLOCK_SIZE + position % BLOCK_SIZE) * 2 * HALF + dims
    new_keys = start + (HEADS + kv_heads) * 2 * HALF + dims
    _rotate(new_keys, keys + slots, inside, cos, sin, HALF)
    new_values = new_keys + KV_HEADS * 2 * HALF
    tl.store(values + slots, tl.load(new_values, inside), inside)
    tl.store(values + slots + HALF, tl.load(new_values + HALF, inside), inside)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, inside: tl.tensor, cos: tl.tensor, sin: tl.tensor, HALF: tl.constexpr
) -> None:
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    tl.debug_barrier()  # a small tile is loaded by several warps, and only one of them stores it in place
    tl.store(target, low * cos - high * sin, inside)
    tl.store(target + HALF, high * cos + low * sin, inside)
