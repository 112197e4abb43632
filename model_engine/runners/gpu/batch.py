"""A batch with all else that a device needs for a step, in one buffer, of which only the parts in use are uploaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from model_engine.runners.batch import Batch
from model_engine.runners.gpu import decode_splits
from model_engine.runners.gpu.decode_splits import DecodeSplitter
from model_engine.runners.gpu.stream import Stream
from model_engine.sampling import gpu_records
from model_engine.sampling.rows import SampleRow
from serving_core.request import Request
from serving_core.scheduling.outputs import Chunk

TOKENS, SAMPLES, DECODES, PROMPTS, ITEMS, _COUNTS = range(6)  # the places in `GpuBatch.counts`

_ALIGN = 4  # words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_FIELDS = 14


@dataclass(frozen=True)
class LaunchShape:
    """What attention is launched for: just the batch, or for a graph the most that any batch of its bucket has."""

    decodes: int
    prompts: int
    prompt_tokens: int
    padded: bool


@dataclass(frozen=True)
class BatchSummary:
    """What the host still needs to know of a batch that is on the device."""

    streams: int = 0  # the chunks that the decodes are of
    decodes: int = 0
    items: int = 0  # of the decodes' attention
    prompt_lengths: Sequence[int] = ()  # each prompt's tokens in this step
    key_counts: Sequence[int] = ()  # the positions that each prompt's last token sees
    decode_blocks: int = 0  # the entries of `block_tables` before the first prompt's
    prompt_width: int = 0  # the entries for each prompt

    @property
    def prompts(self) -> int:
        return len(self.prompt_lengths)

    @property
    def table_entries(self) -> int:
        return self.decode_blocks + self.prompts * self.prompt_width


class GpuBatch(Batch):
    """The rows of the leading chunks of one token, or of one and its drafts, are the *decodes*. The rest are *prompts*.

    The block tables lie end to end, so their size follows the requests' contexts, and not the model's longest.
    """

    def __init__(
        self,
        max_tokens: int,
        max_requests: int,
        max_blocks: int,
        splitter: DecodeSplitter,
        device: torch.device,
        *,
        pinned: bool = False,
    ) -> None:
        self.splitter = splitter
        most_items = splitter.most_items(max_requests)
        words = 4 * max_tokens + (max_requests + 1) * (max_blocks + gpu_records.SAMPLE_WIDTH + 6)
        words += most_items * decode_splits.ITEM_WIDTH + _COUNTS + _FIELDS * _ALIGN
        self._words = torch.zeros(words, dtype=torch.int32, device=device, pin_memory=pinned)
        self._used = 0
        self.items = self._buffer(most_items, decode_splits.ITEM_WIDTH)
        self.counts = self._buffer(_COUNTS)  # a graph's rows beyond them are padding
        self.follows = self._buffer(max_requests)  # 1 for a decode whose token the step before sampled...
        self.sources = self._buffer(max_requests)  # ...as this one of its samples
        self.sample_records = self._buffer(max_requests, gpu_records.SAMPLE_WIDTH).view(torch.float32)
        self.query_starts = self._buffer(max_requests + 1)  # where each prompt starts, from the first one's row
        self.key_counts = self._buffer(max_requests)  # as in the summary
        self.key_starts = self._buffer(max_requests + 1)  # their running sum
        self.table_starts = self._buffer(max_tokens)  # for each token, where its request's blocks start
        super().__init__(max_tokens, max_requests, max_blocks)
        self.block_tables = self.block_tables.view(-1)  # last in the buffer
        self.summary = BatchSummary()
        self.launch_shape = LaunchShape(0, 0, 0, padded=False)

    def _buffer(self, *shape: int) -> Tensor:
        start = self._used + -self._used % _ALIGN
        self._used = start + math.prod(shape)
        return self._words[start : self._used].view(shape)

    def fill(self, chunks: Sequence[Chunk], sampled_before: Mapping[Request, int] | None = None) -> None:
        """For a batch in host memory. `sampled_before` gives each request's place in the samples of the step before."""
        streams = list(takewhile(lambda chunk: len(chunk.tokens) == 1 + chunk.num_draft_tokens, chunks))
        lengths = [position + 1 for chunk in streams for position in range(chunk.start, chunk.end)]
        items = self.splitter.plan(np.array(lengths, np.int32))
        self.items.numpy()[: len(items)] = items
        decodes, prompts = len(lengths), chunks[len(streams) :]
        summary = self.summary = BatchSummary(
            streams=len(streams),
            decodes=decodes,
            items=len(items),
            prompt_lengths=[len(chunk.tokens) for chunk in prompts],
            key_counts=[chunk.end for chunk in prompts],
            decode_blocks=sum(len(chunk.blocks) for chunk in streams),
            prompt_width=max((len(chunk.blocks) for chunk in prompts), default=0),
        )
        super().fill(chunks)
        self._fill_follows(chunks, sampled_before or {})
        self.counts.numpy()[:] = self.tokens, self.samples, decodes, summary.prompts, summary.items
        self.launch_shape = LaunchShape(decodes, summary.prompts, self.tokens - decodes, padded=False)
        if prompts:
            self.query_starts.numpy()[1 : len(prompts) + 1] = list(accumulate(summary.prompt_lengths))
            self.key_starts.numpy()[1 : len(prompts) + 1] = list(accumulate(summary.key_counts))
            self.key_counts.numpy()[: len(prompts)] = summary.key_counts

    def _fill_tables(self, chunks: Sequence[Chunk]) -> None:
        tables, starts, start = self.block_tables.numpy(), [], 0
        for index, chunk in enumerate(chunks):
            tables[start : start + len(chunk.blocks)] = chunk.blocks
            starts.append(start)
            start += len(chunk.blocks) if index < self.summary.streams else self.summary.prompt_width
        self.table_starts.numpy()[: self.tokens] = np.array(starts, np.int32)[self.seq_index.numpy()[: self.tokens]]

    def _fill_follows(self, chunks: Sequence[Chunk], sampled_before: Mapping[Request, int]) -> None:
        follows, sources = self.follows.numpy(), self.sources.numpy()
        follows[:] = 0
        for row, chunk in enumerate(chunks):
            if chunk.uses_in_flight_token:
                assert row < self.summary.streams == self.summary.decodes
                follows[row] = 1
                sources[row] = sampled_before[chunk.request]

    def blocks_at(self, rows: Tensor | slice, indices: Tensor) -> Tensor:
        return self.block_tables[self.table_starts[rows] + indices]

    def prompt_tables(self) -> Tensor:
        """[prompt, block]. A shorter prompt's table ends in blocks that are not its own."""
        summary = self.summary
        return self.block_tables[summary.decode_blocks : summary.table_entries].view(summary.prompts, -1)

    def set_samples(self, draws: Sequence[SampleRow], state_rows: Mapping[Request, int] | None = None) -> None:
        """`state_rows` has the row in the `LogitsState` of each request whose logits are adjusted."""
        super().set_samples(draws)
        self.sample_rows.numpy()[self.samples :] = 0  # a padded step reads them, and an earlier step's may not exist
        self.counts.numpy()[SAMPLES] = self.samples
        self.sample_records.numpy()[: self.samples] = _draw_rows(draws, state_rows or {})

    def replace_samples(self, draws: Sequence[SampleRow], state_rows: Mapping[Request, int], stream: Stream) -> None:
        """As `want`, for the batch on the device, behind the work already queued."""
        self.samples = len(draws)
        self.counts[SAMPLES : SAMPLES + 1].fill_(self.samples)
        self.sample_rows[: self.samples] = stream.upload(np.array([draw.row for draw in draws], np.int32))
        self.sample_records[: self.samples] = stream.upload(_draw_rows(draws, state_rows))

    def upload(self, filled: "GpuBatch") -> None:
        """Queue a copy of a batch of the same sizes, which must then stay as it is until the copy has run."""
        summary = self.summary = filled.summary
        self.tokens, self.samples, self.launch_shape = filled.tokens, filled.samples, filled.launch_shape
        items = slice(summary.items * decode_splits.ITEM_WIDTH)
        rest = slice(self.counts.storage_offset(), self.block_tables.storage_offset() + summary.table_entries)
        for words in (items, rest):
            self._words[words].copy_(filled._words[words], non_blocking=True)


def _draw_rows(draws: Sequence[SampleRow], state_rows: Mapping[Request, int]) -> np.ndarray:
    rows = [gpu_records.sample_record(draw, state_rows) for draw in draws]
    return np.array(rows, np.float32).reshape(len(draws), gpu_records.SAMPLE_WIDTH)
