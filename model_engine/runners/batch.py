"""One step's input: the tokens of all its requests, flattened into buffers that never move."""

import numpy as np
import torch
from numpy.typing import NDArray

from serving_core.scheduling.step import Step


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

    def fill(self, step: Step) -> None:
        token_ids = list(step.decodes.token_ids)
        positions = list(step.decodes.positions)
        seq_index = list(range(len(step.decodes)))
        for index, chunk in enumerate(step.chunks, len(step.decodes)):
            token_ids += chunk.tokens
            positions += range(chunk.start, chunk.end)
            seq_index += [index] * len(chunk.tokens)
        self.tokens = len(token_ids)
        self.token_ids.numpy()[: self.tokens] = token_ids
        self.positions.numpy()[: self.tokens] = positions
        self.seq_index.numpy()[: self.tokens] = seq_index
        self._fill_block_tables(step)

    def _fill_block_tables(self, step: Step) -> None:
        tables = self.block_tables.numpy()
        for index, blocks in enumerate([*step.decodes.tables(), *(chunk.blocks for chunk in step.chunks)]):
            tables[index, : len(blocks)] = blocks

    def blocks_at(self, rows: torch.Tensor | slice, indices: torch.Tensor) -> torch.Tensor:
        """The blocks at `indices` in the tables of these rows' requests."""
        return self.block_tables[self.seq_index[rows], indices]

    def set_sample_rows(self, rows: NDArray[np.intp]) -> None:
        """Choose the rows whose logits are computed next: at most `max_requests` of them."""
        self.samples = len(rows)
        self.sample_rows.numpy()[: self.samples] = rows
