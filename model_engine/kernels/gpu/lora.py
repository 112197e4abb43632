"""Adds the products of LoRA adapters to a linear layer's output. model_engine/lora has the tiles and the layout.

The grids depend only on the number of rows, and a program whose tile is unused ends at once. So one CUDA graph serves
any mix of adapters. Every size is fixed, so a row's bits do not depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu.launch import launch
from model_engine.lora.matrix import RANK_BLOCK, LoraMatrix
from model_engine.lora.tiles import TILE_ROWS, most_tiles
from model_engine.runners.batch import Batch
from serving_core.adapters.slots import BASE_SLOT

_STEP = 128  # along the depth
_COLUMNS = 128  # of the output, in one program
_MOST_SPLITS = 8  # of the depth. A few tiles alone would leave most of a GPU idle.
_BASE_SLOT = tl.constexpr(BASE_SLOT)
_RANK_BLOCK = tl.constexpr(RANK_BLOCK)
_TILE_ROWS = tl.constexpr(TILE_ROWS)


def add_lora(x: Tensor, matrix: LoraMatrix, batch: Batch, out: Tensor) -> None:
    tiles = most_tiles(len(x), batch.adapter_slots)
    _, max_blocks, lines, _ = matrix.lines.shape
    parts = len(matrix.parts)
    steps = triton.cdiv(matrix.depth, _STEP)
    splits = min(_MOST_SPLITS, steps)
    shrunk = x.new_empty(tiles, parts, max_blocks, splits, TILE_ROWS, RANK_BLOCK, dtype=torch.float32)
    tensors = (batch.adapter_tiles, matrix.lines, matrix.part_table, matrix.rank_blocks, shrunk)
    sizes = {"DEPTH": matrix.depth, "LINES": lines, "PARTS": parts, "MAX_BLOCKS": max_blocks, "SPLITS": splits}
    launch(_lora_shrink, (tiles, parts * max_blocks, splits), x, *tensors, **sizes, STEP=_STEP, num_warps=4)
    grid = (tiles, parts, triton.cdiv(max(part.width for part in matrix.parts), _COLUMNS))
    launch(_lora_expand, grid, out, matrix.scales, *tensors, **sizes, WIDTH=out.shape[1], COLUMNS=_COLUMNS, num_warps=4)


@triton.jit
def _lora_shrink(
    x: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    part_table: tl.tensor,
    rank_blocks: tl.tensor,
    shrunk: tl.tensor,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One split's share of x Aᵀ, for one tile and one rank block of one projection."""
    tile = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1) // MAX_BLOCKS
    block = tl.program_id(1) % MAX_BLOCKS
    split = tl.program_id(2)
    slot, rows = _read_tile(tiles, tile)
    if slot == _BASE_SLOT:
        return
    if block >= tl.load(rank_blocks + (slot - 1) * PARTS + part):
        return
    a = lines + (((slot - 1) * MAX_BLOCKS + block) * LINES + tl.load(part_table + 3 * part)) * _RANK_BLOCK
    ranks = tl.arange(0, _RANK_BLOCK)
    sums = tl.zeros((_TILE_ROWS, _RANK_BLOCK), tl.float32)
    for start in range(0, DEPTH, SPLITS * STEP):
        k = start + split * STEP + tl.arange(0, STEP)
        values = tl.load(x + rows[:, None] * DEPTH + k[None, :], (rows >= 0)[:, None] & (k < DEPTH)[None, :], 0.0)
        weights = tl.load(a + k[:, None] * _RANK_BLOCK + ranks[None, :], (k < DEPTH)[:, None], 0.0)
        sums = tl.dot(values, weights, sums, input_precision="ieee")
    tl.store(_shrunk_at(shrunk, ((tile * PARTS + part) * MAX_BLOCKS + block) * SPLITS + split), sums)


@triton.jit
def _lora_expand(
    out: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tensor,
    lines: tl.tensor,
    part_table: tl.tensor,
    rank_blocks: tl.tensor,
    shrunk: tl.tensor,
    DEPTH: tl.constexpr,
    LINES: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """out += scale * shrunk Bᵀ, for one tile and some columns of one projection."""
    tile = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    slot, rows = _read_tile(tiles, tile)
    if slot == _BASE_SLOT:
        return
    entry = (slot - 1) * PARTS + part
    num_blocks = tl.load(rank_blocks + entry)
    width = tl.load(part_table + 3 * part + 2)
    if (num_blocks == 0) | (tl.program_id(2) * COLUMNS >= width):
        return
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    b = lines + ((slot - 1) * MAX_BLOCKS * LINES + tl.load(part_table + 3 * part) + DEPTH) * _RANK_BLOCK
    b_lines = (columns // _RANK_BLOCK * _RANK_BLOCK)[None, :] + tl.arange(0, _RANK_BLOCK)[:, None]
    b_offsets = b_lines * _RANK_BLOCK + (columns % _RANK_BLOCK)[None, :]
    stored_columns = columns < tl.cdiv(width, _RANK_BLOCK) * _RANK_BLOCK  # in whole lines, for wide loads

    sums = tl.zeros((_TILE_ROWS, COLUMNS), tl.float32)
    for block in range(MAX_BLOCKS):
        if block < num_blocks:
            values = tl.zeros((_TILE_ROWS, _RANK_BLOCK), tl.float32)
            for split in tl.static_range(SPLITS):
                values += tl.load(_shrunk_at(shrunk, ((tile * PARTS + part) * MAX_BLOCKS + block) * SPLITS + split))
            weights = tl.load(b + block * LINES * _RANK_BLOCK + b_offsets, stored_columns[None, :], 0.0)
            sums = tl.dot(values.to(weights.dtype), weights, sums, input_precision="ieee")

    outputs = out + rows[:, None] * WIDTH + tl.load(part_table + 3 * part + 1) + columns[None, :]
    mask = (rows >= 0)[:, None] & (columns < width)[None, :]
    tl.store(outputs, tl.load(outputs, mask, 0.0).to(tl.float32) + sums * tl.load(scales + entry), mask)


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Its slot, and its rows."""
    start = tiles + tile * (1 + _TILE_ROWS)
    return tl.load(start).to(tl.int64), tl.load(start + 1 + tl.arange(0, _TILE_ROWS)).to(tl.int64)


@triton.jit
def _shrunk_at(shrunk: tl.tensor, index: tl.tensor) -> tl.tensor:
    rows = index * _TILE_ROWS + tl.arange(0, _TILE_ROWS)
    return shrunk + rows[:, None] * _RANK_BLOCK + tl.arange(0, _RANK_BLOCK)[None, :]
