"""A batch with all else that a device needs for a step, in one buffer, so that one copy uploads it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from model_engine.batch import Batch
from model_engine.device import records
from model_engine.device.stream import Stream
from model_engine.draws import Draw
from serving_core.request import Request
from serving_core.step import Chunk

_ALIGN = 4  # words. Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_FIELDS = 12


@dataclass(frozen=True)
class Extent:
    """What attention is launched for: just the batch, or for a graph the most that any batch of its bucket has."""

    decodes: int
    prompts: int
    prompt_tokens: int
    padded: bool


class DeviceBatch(Batch):
    """The leading chunks of one token each are the *decodes*: their row is their owner. The rest are the *prompts*."""

    def __init__(
        self, max_tokens: int, max_requests: int, max_blocks: int, device: torch.device, *, pinned: bool = False
    ) -> None:
        words = 3 * max_tokens + (max_requests + 1) * (max_blocks + records.DRAW_WIDTH + 6) + 4 + _FIELDS * _ALIGN
        self._words, self._used = torch.zeros(words, dtype=torch.int32, device=device, pin_memory=pinned), 0
        self.counts = self._buffer(4)  # tokens, samples, decodes, prompts. A graph's rows beyond them are padding.
        self.follows = self._buffer(max_requests)  # 1 for a decode whose token the step before sampled...
        self.sources = self._buffer(max_requests)  # ...as this one of its samples
        self.draws = self._buffer(max_requests, records.DRAW_WIDTH).view(torch.float32)
        self.query_starts = self._buffer(max_requests + 1)  # where each prompt starts, from the first one's row
        self.key_counts = self._buffer(max_requests)  # the positions that each prompt's last token sees
        self.key_starts = self._buffer(max_requests + 1)  # their running sum
        super().__init__(max_tokens, max_requests, max_blocks)
        self.decodes = self.prompts = self.most_queries = self.most_keys = 0
        self.extent = Extent(0, 0, 0, padded=False)

    def _buffer(self, *shape: int) -> Tensor:
        start = self._used + -self._used % _ALIGN
        self._used = start + math.prod(shape)
        return self._words[start : self._used].view(shape)

    def fill(self, chunks: Sequence[Chunk], sampled_before: Mapping[Request, int] | None = None) -> None:
        """For a batch in host memory. `sampled_before` gives each request's place in the samples of the step before."""
        super().fill(chunks)
        self.decodes = next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1), len(chunks))
        follows, sources = self.follows.numpy(), self.sources.numpy()
        follows[:] = 0
        for row, chunk in enumerate(chunks):
            if chunk.follows:
                assert sampled_before and row < self.decodes
                follows[row], sources[row] = 1, sampled_before[chunk.request]

        prompts = chunks[self.decodes :]
        queries, keys = [len(chunk.tokens) for chunk in prompts], [chunk.end for chunk in prompts]
        self.prompts, self.most_queries, self.most_keys = len(prompts), max(queries, default=0), max(keys, default=0)
        self.counts.numpy()[:] = self.tokens, self.samples, self.decodes, self.prompts
        self.extent = Extent(self.decodes, self.prompts, self.tokens - self.decodes, padded=False)
        if prompts:
            self.query_starts.numpy()[1 : self.prompts + 1] = list(accumulate(queries))
            self.key_starts.numpy()[1 : self.prompts + 1] = list(accumulate(keys))
            self.key_counts.numpy()[: self.prompts] = keys

    def want(self, draws: Sequence[Draw]) -> None:
        super().want(draws)
        self.counts.numpy()[1] = self.samples
        if draws:
            self.draws.numpy()[: self.samples] = [records.draw_row(draw) for draw in draws]

    def want_instead(self, draws: Sequence[Draw], stream: Stream) -> None:
        """As `want`, for the batch on the device, behind the work already queued."""
        self.samples = len(draws)
        self.counts[1:2].fill_(self.samples)
        self.sample_rows[: self.samples] = stream.upload(np.array([draw.row for draw in draws], np.int32))
        self.draws[: self.samples] = stream.upload(np.array([records.draw_row(draw) for draw in draws], np.float32))

    def upload(self, filled: "DeviceBatch") -> None:
        """Queue a copy of a batch of the same sizes, which must then stay as it is until the copy has run."""
        unused_tables = len(self.block_tables) - filled.decodes - filled.prompts  # they come last in the buffer
        end = self._used - unused_tables * self.block_tables.shape[1]
        self._words[:end].copy_(filled._words[:end], non_blocking=True)
        self.tokens, self.samples, self.decodes = filled.tokens, filled.samples, filled.decodes
        self.prompts, self.most_queries, self.most_keys = filled.prompts, filled.most_queries, filled.most_keys
        self.extent = filled.extent
