"""One step's input: the chunks of all its requests, flattened into buffers that never move."""

from collections.abc import Sequence

import torch

from model_engine.sampling.rows import SampleRow
from serving_core.scheduling.outputs import Chunk


class Batch:
    """The model's input, with a row for each token. Only the leading `tokens` rows are in use."""

    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int) -> None:
        self.token_ids = self._buffer(max_tokens)
        self.positions = self._buffer(max_tokens)
        self.seq_index = self._buffer(max_tokens)  # each token's row of `block_tables`
        self.sample_rows = self._buffer(max_requests)  # the rows whose logits are wanted
        self.block_tables = self._buffer(max_requests, max_blocks)
        self.tokens = 0
        self.samples = 0  # the entries of `sample_rows` in use

    def _buffer(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        seq_index: list[int] = []
        for index, chunk in enumerate(chunks):
            token_ids += chunk.tokens
            positions += range(chunk.start, chunk.end)
            seq_index += [index] * len(chunk.tokens)
        self.tokens = len(token_ids)
        self.token_ids.numpy()[: self.tokens] = token_ids
        self.positions.numpy()[: self.tokens] = positions
        self.seq_index.numpy()[: self.tokens] = seq_index
        self._fill_block_tables(chunks)

    def _fill_block_tables(self, chunks: Sequence[Chunk]) -> None:
        tables = self.block_tables.numpy()
        for index, chunk in enumerate(chunks):
            tables[index, : len(chunk.blocks)] = chunk.blocks

    def blocks_at(self, rows: torch.Tensor | slice, indices: torch.Tensor) -> torch.Tensor:
        """The blocks at `indices` in the tables of these rows' requests."""
        return self.block_tables[self.seq_index[rows], indices]

    def set_samples(self, samples: Sequence[SampleRow]) -> None:
        """Choose the rows whose logits are computed next: at most `max_requests` of them."""
        self.samples = len(samples)
        self.sample_rows.numpy()[: self.samples] = [sample.row for sample in samples]
