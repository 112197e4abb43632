"""All the slots' adapters of one fused matrix, in the one layout that every back end reads.

An adapter adds `scale * B A x` to a projection's output. Its rank is cut into *rank blocks* of 16, padded with zeros,
whose products are added one after another. So a result does not depend on the largest rank that the slots allow.

A rank block of one projection is a run of *lines* of 16 numbers, in the order in which a kernel reads them:

    a line for each input k                         A[:, k]
    for each 16 outputs from j, a line for each r   B[j : j + 16, r]
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from model_engine.kv_cache.host_memory import Arena

RANK_BLOCK = 16

# A and B are scaled to peak just under 2 ** this. float16 then keeps their small entries, and A x does not overflow it.
_PEAK_EXPONENT = -4


class Part(NamedTuple):
    """Where one projection lies in a fused matrix."""

    first_line: int
    first_column: int  # of the output
    width: int


class LoraMatrix:
    """The tensors never move, so a recorded pass stays valid as adapters come and go. Slot `s` has index `s - 1`."""

    def __init__(
        self,
        depth: int,
        widths: Sequence[int],
        num_slots: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
        arena: Arena | None = None,
    ) -> None:
        """`widths` has the outputs of each projection, which share `depth` inputs. `arena` is for the host."""
        self.depth = depth
        self.parts: list[Part] = []
        lines = 0
        for index, width in enumerate(widths):
            self.parts.append(Part(lines, sum(widths[:index]), width))
            lines += depth + _padded(width)
        max_blocks = _padded(max_rank) // RANK_BLOCK
        self.part_table = torch.tensor(self.parts, dtype=torch.int32, device=device)
        shape = (num_slots, max_blocks, lines, RANK_BLOCK)
        if arena:
            self.lines = arena.take(math.prod(shape), dtype).view(shape)
        else:
            self.lines = torch.empty(shape, dtype=dtype, device=device)
        # For each slot and part. With no rank blocks, the adapter leaves that projection as it is.
        self.rank_blocks = torch.zeros(num_slots, len(widths), dtype=torch.int32, device=device)
        self.scales = torch.zeros(num_slots, len(widths), dtype=torch.float32, device=device)

    def write(self, slot: int, part: int, lines: Tensor, scale: float) -> None:
        """`lines` is from `in_lines`. Each copy is contiguous, so on a GPU it needs no kernel and no more memory."""
        first_line = self.parts[part].first_line
        for block, block_lines in enumerate(lines):
            self.lines[slot - 1, block, first_line : first_line + len(block_lines)].copy_(block_lines)
        self.scales[slot - 1, part : part + 1].copy_(torch.tensor([scale], dtype=torch.float32))
        self.rank_blocks[slot - 1, part : part + 1].copy_(torch.tensor([len(lines)], dtype=torch.int32))

    def clear(self, slot: int, part: int) -> None:
        self.rank_blocks[slot - 1, part : part + 1].copy_(torch.zeros(1, dtype=torch.int32))

    def read(self, slot: int, part: int) -> tuple[Tensor, Tensor]:
        """A [rank, depth] and the scaled B [width, rank], in float32."""
        first_line, _, width = self.parts[part]
        blocks = self.lines[slot - 1, : int(self.rank_blocks[slot - 1, part]), first_line:]
        a_lines = blocks[:, : self.depth].float()
        b_lines = blocks[:, self.depth : self.depth + _padded(width)].float()
        a = a_lines.transpose(1, 2).flatten(0, 1)
        b = b_lines.unflatten(1, (-1, RANK_BLOCK)).permute(1, 3, 0, 2).flatten(0, 1).flatten(1)
        return a, b[:width] * self.scales[slot - 1, part]


def in_lines(a: Tensor, b: Tensor) -> Tensor:
    """[rank block, line, 16], from A [rank, depth] and B [width, rank]."""
    width, rank = b.shape
    a = functional.pad(a, (0, 0, 0, _padded(rank) - rank))
    b = functional.pad(b, (0, _padded(rank) - rank, 0, _padded(width) - width))
    a_lines = a.unflatten(0, (-1, RANK_BLOCK)).transpose(1, 2)
    b_tiles = b.unflatten(1, (-1, RANK_BLOCK)).unflatten(0, (-1, RANK_BLOCK))  # [16 outputs, j, rank block, r]
    return torch.cat([a_lines, b_tiles.permute(2, 0, 3, 1).flatten(1, 2)], dim=1)


def normalised(weight: Tensor) -> tuple[Tensor, float]:
    """The weight in float32 and in the range that suits 16 bits, and the power of two that scales it back."""
    _, exponent = math.frexp(float(weight.abs().max()))
    factor = math.ldexp(1.0, exponent - _PEAK_EXPONENT)
    return (weight.double() / factor).float(), factor


def _padded(size: int) -> int:
    return size + -size % RANK_BLOCK
