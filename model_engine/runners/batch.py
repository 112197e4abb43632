"""One step's input: the chunks of all its requests, flat, in buffers that never move."""

from collections.abc import Sequence

import torch

from model_engine.sampling.rows import SampleRow
from serving_core.scheduling.outputs import Chunk


class Batch:
    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int) -> None:
        self.token_ids = self._buffer(max_tokens)
        self.positions = self._buffer(max_tokens)
        self.seq_index = self._buffer(max_tokens)  # each token's row of `block_tables`
        self.sample_rows = self._buffer(max_requests)  # the tokens whose logits are wanted
        self.block_tables = self._buffer(max_requests, max_blocks)
        self.tokens = self.samples = 0

    def _buffer(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        ids: list[int] = []
        positions: list[int] = []
        seq_index: list[int] = []
        for owner, chunk in enumerate(chunks):
            ids += chunk.tokens
            positions += range(chunk.start, chunk.end)
            seq_index += [owner] * len(chunk.tokens)
        self.tokens = len(ids)
        self.token_ids.numpy()[: self.tokens] = ids
        self.positions.numpy()[: self.tokens] = positions
        self.seq_index.numpy()[: self.tokens] = seq_index
        self._fill_tables(chunks)

    def _fill_tables(self, chunks: Sequence[Chunk]) -> None:
        tables = self.block_tables.numpy()
        for owner, chunk in enumerate(chunks):
            tables[owner, : len(chunk.blocks)] = chunk.blocks

    def blocks_at(self, rows: torch.Tensor | slice, indices: torch.Tensor) -> torch.Tensor:
        """The blocks at `indices` in the tables of these rows' requests."""
        return self.block_tables[self.seq_index[rows], indices]

    def set_samples(self, draws: Sequence[SampleRow]) -> None:
        """Ask for these rows' logits: no more of them than the batch has requests."""
        self.samples = len(draws)
        self.sample_rows.numpy()[: self.samples] = [draw.row for draw in draws]
