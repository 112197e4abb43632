"""One step's input: the chunks of all its requests, flat, in buffers that never move."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from model_engine.draws import Draw
from serving_core.step import Chunk


class Batch:
    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int) -> None:
        self.token_ids = self._buffer(max_tokens)
        self.positions = self._buffer(max_tokens)
        self.owners = self._buffer(max_tokens)  # each token's row of `block_tables`
        self.sample_rows = self._buffer(max_requests)  # the tokens whose logits are wanted
        self.block_tables = self._buffer(max_requests, max_blocks)
        self.tokens = self.samples = 0

    def _buffer(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    @cached_property
    def _arrays(self) -> list[NDArray[np.int32]]:
        """Kept, because dropping such a view lets go of the GIL, and the step would wait for the event loop."""
        buffers = self.token_ids, self.positions, self.owners, self.block_tables, self.sample_rows
        return [buffer.numpy() for buffer in buffers]

    def fill(self, chunks: Sequence[Chunk]) -> None:
        ids: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        *flat, tables, _ = self._arrays
        for owner, chunk in enumerate(chunks):
            ids += chunk.tokens
            positions += range(chunk.start, chunk.end)
            owners += [owner] * len(chunk.tokens)
            tables[owner, : len(chunk.blocks)] = chunk.blocks
        self.tokens = len(ids)
        for array, values in zip(flat, (ids, positions, owners), strict=True):
            array[: self.tokens] = values

    def want(self, draws: Sequence[Draw]) -> None:
        """Ask for these rows' logits: no more of them than the batch has requests."""
        self.samples = len(draws)
        self._arrays[-1][: self.samples] = [draw.row for draw in draws]
