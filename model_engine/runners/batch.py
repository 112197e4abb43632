"""One step's input: the tokens of all its requests, flattened into buffers that never move."""

import struct
from array import array
from collections.abc import Sequence

import torch

from model_engine.lora.tiles import adapter_tiles_shape, tiles_of
from serving_core.scheduling.step import Step


class Batch:
    """The model's input, with a row for each token. Only the leading `tokens` rows are in use."""

    def __init__(self, max_tokens: int, max_requests: int, max_blocks: int, adapter_slots: int = 0) -> None:
        self.token_ids = self._buffer(max_tokens)
        self.positions = self._buffer(max_tokens)
        self.seq_index = self._buffer(max_tokens)  # each token's row of `block_tables`
        self.sample_rows = self._buffer(max_requests)  # the rows whose logits are wanted
        self.adapter_tiles = self._buffer(*adapter_tiles_shape(max_tokens, adapter_slots))
        self.block_tables = self._buffer(max_requests, max_blocks)
        self.adapter_slots = adapter_slots
        self.tokens = 0
        self.samples = 0  # the entries of `sample_rows` in use
        self._host_views: dict[int, memoryview] = {}  # by the id of each buffer

    def _buffer(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def _write(self, buffer: torch.Tensor, values: Sequence[int], start: int = 0) -> None:
        """Write int32s, or their bytes, into a host buffer. NumPy would take longer, and let go of the GIL."""
        view = self._host_views.get(id(buffer))
        if view is None:
            view = self._host_views[id(buffer)] = buffer.numpy().reshape(-1).data.cast("B")
        if isinstance(values, bytes | array | memoryview):
            packed = memoryview(values).cast("B")
            view[4 * start : 4 * start + len(packed)] = packed
        else:
            struct.pack_into(f"{len(values)}i", view, 4 * start, *values)

    def fill(self, step: Step) -> None:
        self.tokens = len(step.decodes)
        self._write(self.token_ids, step.decodes.token_ids)
        self._write(self.positions, step.decodes.positions)
        self._write(self.seq_index, range(self.tokens))
        for index, chunk in enumerate(step.chunks, len(step.decodes)):
            self._write(self.token_ids, chunk.tokens, self.tokens)
            self._write(self.positions, range(chunk.start, chunk.end), self.tokens)
            self._write(self.seq_index, [index] * len(chunk.tokens), self.tokens)
            self.tokens += len(chunk.tokens)
        self._fill_block_tables(step)
        if self.adapter_slots:
            self._write(self.adapter_tiles, bytes(self.adapter_tiles.nbytes))
            self._write(self.adapter_tiles, tiles_of(step))

    def _fill_block_tables(self, step: Step) -> None:
        width = self.block_tables.shape[1]
        for index, blocks in enumerate([*step.decodes.packed_tables, *(chunk.blocks for chunk in step.chunks)]):
            self._write(self.block_tables, blocks, index * width)

    def blocks_at(self, rows: torch.Tensor | slice, indices: torch.Tensor) -> torch.Tensor:
        """The blocks at `indices` in the tables of these rows' requests."""
        return self.block_tables[self.seq_index[rows], indices]

    def set_sample_rows(self, rows: Sequence[int]) -> None:
        """Choose the rows whose logits are computed next: at most `max_requests` of them."""
        self.samples = len(rows)
        self._write(self.sample_rows, rows)
