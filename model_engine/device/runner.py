"""A runner that only queues work: one upload, the step or its graph, and one copy back.

Tokens are sampled on the device and stay there for the next step, so that step can be queued before this one has run.
A step with penalties or a grammar needs that token on the host. It gets it while its own layers run, and then samples
once more, from adjusted logits.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kv_transfer.transport import Pieces
from model_engine.checkpoint import WeightSource
from model_engine.device import records
from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.device.graphs import Bucket, Buckets, Record, Step
from model_engine.device.pieces import DevicePieces
from model_engine.device.steering import steer
from model_engine.device.stream import Stream
from model_engine.draws import Draw, draws_of
from model_engine.kernels.interface import DeviceKernels
from model_engine.model import build_model
from model_engine.parallel.group import ALONE, Group
from model_engine.runner import Collect
from serving_core.block_keys import KeyChain, blocks_for
from serving_core.request import Request, Sampling, Token
from serving_core.steering import Adjustment
from serving_core.step import Chunk, Limits


class DeviceRunner:
    runs_ahead = True

    def __init__(
        self,
        config: Any,
        weights: WeightSource,
        kernels: DeviceKernels[Any],
        cache: DeviceCache,
        limits: Limits,
        max_model_len: int,
        recorder: Callable[[Stream], Record] | None = None,
        group: Group = ALONE,
    ) -> None:
        """Without a `recorder`, steps are padded just the same, and run eagerly."""
        self.stream = Stream(kernels.device)
        self._kernels, self._cache, self._recorder = kernels, cache, recorder
        self._limits, self._max_model_len, self._vocab_size = limits, max_model_len, config.vocab_size
        self._pieces = DevicePieces(cache, kernels)
        self.pieces: Pieces = self._pieces
        sizes = limits.batch_tokens, limits.seats, blocks_for(max_model_len, limits.block_size)
        with self.stream.current():
            self._batch = DeviceBatch(*sizes, kernels.device)
            self._picks = torch.zeros(limits.seats, records.PICK_WIDTH, device=kernels.device)
            self._model = build_model(config, weights, kernels, self._batch, cache, max_model_len, group)
        # Two steps can be under way, and each has its own host buffers.
        self._host_buffers = itertools.cycle(
            (
                DeviceBatch(*sizes, torch.device("cpu"), pinned=self.stream.cuda is not None),
                self.stream.host_buffer(*self._picks.shape, dtype=torch.float32),
            )
            for _ in range(2)
        )
        self._sampled_before: dict[Request, int] = {}
        self._before = self.stream.mark(), torch.empty(0)  # the end of the step before, and its picks on the host
        self._buckets = Buckets(limits)
        self.graphs: dict[Bucket, Step] = {}
        self.stream.mark().wait()

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        (filled, landed), draws = next(self._host_buffers), draws_of(chunks)
        ordinary, others = [draw for draw in draws if draw.ordinary], [draw for draw in draws if not draw.ordinary]
        filled.fill(chunks, self._sampled_before)
        filled.want(ordinary)
        with self.stream.current():
            for source, target in (chunk.copy for chunk in chunks if chunk.copy):
                self._cache.data[:, :, target] = self._cache.data[:, :, source]
            self._batch.upload(filled)
            bucket = self._buckets.of(filled) or Bucket(filled.tokens, filled.samples, filled.extent)
            if graph := self.graphs.get(bucket):
                graph()
            else:
                self._step(bucket)
            if any(draw.steered for draw in ordinary):
                self._sample(self._model.last_logits(len(ordinary)), self._adjustments(ordinary, chunks), self._picks)
            landed = landed[: len(ordinary)].copy_(self._picks[: len(ordinary)], non_blocking=True)
            landed_others = self._draw_others(others) if others else landed[:0]
        end = self.stream.mark()
        sampling = (chunk for chunk in chunks if chunk.sampling and chunk.sampling.choices == 1)
        self._sampled_before = {chunk.request: index for index, chunk in enumerate(sampling)}
        self._before = end, landed

        def collect() -> list[Token | None]:
            end.wait()
            usual = iter(records.read_picks(landed.numpy(), [draw.sampling for draw in ordinary]))
            rest = iter(records.read_picks(landed_others.numpy(), [draw.sampling for draw in others]))
            return [next(usual if draw.ordinary else rest) for draw in draws]

        return collect

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        return self.launch(chunks)()

    def resize_pool(self, blocks: int) -> None:
        """For start-up. The graphs hold the old pool's address, so they go too."""
        self.graphs = {}
        with self.stream.current():
            self._cache.resize(blocks)
        self.stream.mark().wait()

    def warm_up(self) -> None:
        """Record the graphs, and run the largest step and a transfer's copies. Block 0 is overwritten.

        Afterwards every kernel is compiled, and torch holds all the memory that serving will ask of it.
        """
        self.record_graphs()  # first, as each capture empties the allocator's cache
        seats, longest = self._limits.seats, self._max_model_len
        lengths = [min(longest, (self._limits.batch_tokens + seat) // seats) for seat in range(seats)]
        for step in (lengths, [min(2, self._limits.batch_tokens)], [1], [1] * seats):
            self.run([self._trial_chunk(length) for length in step])
        nothing, everything = np.empty(0, np.int64), np.full(self._vocab_size // 8 + 1, 0xFF, np.uint8)
        masked = Adjustment(nothing, 1.0, nothing, np.empty(0, np.float32), everything)
        with self.stream.current():
            self._sample(self._model.last_logits(seats), [masked] * seats, self._picks)
        self.stream.mark().wait()
        self._pieces.prepare()

    def record_graphs(self) -> None:
        if self._recorder is None:
            return
        self.graphs = {}
        filled, _ = next(self._host_buffers)
        filled.fill([])  # every row is padding, so the cache stays as it is
        filled.want([])
        with self.stream.current():
            self._batch.upload(filled)
            record = self._recorder(self.stream)
            for bucket in self._buckets.largest_first():  # the smaller then fit in the scratch memory of the largest
                self.graphs[bucket] = record(functools.partial(self._step, bucket))
        self.stream.mark().wait()

    def _step(self, bucket: Bucket) -> None:
        batch, rows, samples, decodes = self._batch, bucket.rows, bucket.samples, bucket.extent.decodes
        batch.extent = bucket.extent
        ids, before = batch.token_ids[:decodes], self._picks[:, records.TOKEN].index_select(0, batch.sources[:decodes])
        ids.copy_(torch.where(batch.follows[:decodes] != 0, before, ids))
        self._model.forward(rows)
        if samples:
            self._kernels.sample(self._model.logits(samples), batch, self._picks[:samples])

    def _adjustments(self, draws: Sequence[Draw], chunks: Sequence[Chunk]) -> list[Adjustment | None]:
        (end, picks), last = self._before, dict[Request | None, int]()
        for chunk in chunks:
            if chunk.follows and chunk.request.steering:
                end.wait()
                last[chunk.request] = int(picks.numpy()[self._sampled_before[chunk.request], records.TOKEN])
        return [draw.adjustment(last.get(draw.steered)) for draw in draws]

    def _sample(self, logits: Tensor, adjustments: Sequence[Adjustment | None], picks: Tensor) -> None:
        steered = steer(logits, adjustments, self.stream) if any(adjustments) else None
        self._kernels.sample(logits, self._batch, picks[: len(logits)], steered)

    def _draw_others(self, draws: Sequence[Draw]) -> Tensor:
        """Prompt tokens' scores and stems' first tokens, a batch's worth at a time. Returns their picks on the host."""
        picks, most = self._picks.new_empty(len(draws), records.PICK_WIDTH), self._limits.seats
        for start in range(0, len(draws), most):
            self._batch.want_instead(group := draws[start : start + most], self.stream)
            # A copy, as a slice of `picks` might not be aligned as the kernel was compiled for.
            part = self._picks.new_empty(len(group), records.PICK_WIDTH)
            self._sample(self._model.logits(len(group)), [draw.adjustment() for draw in group], part)
            picks[start : start + most] = part
        return self.stream.host_buffer(*picks.shape, dtype=picks.dtype).copy_(picks, non_blocking=True)

    def _trial_chunk(self, length: int) -> Chunk:
        request = Request("", [0] * length, Sampling(1), KeyChain(b"", "", self._limits.block_size))
        return Chunk(request, 0, request.tokens, [0] * blocks_for(length, self._limits.block_size), request.sampling)
