"""A runner that only queues work: one upload, the step or its graph, and one copy back.

Tokens are sampled on the device and stay there for the next step, so that step can be queued before this one has run.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kv_transfer.transport import Pieces
from model_engine.checkpoint import WeightSource
from model_engine.device import records
from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.device.graphs import Record, Step, buckets
from model_engine.device.pieces import DevicePieces
from model_engine.device.stream import Stream
from model_engine.kernels.interface import DeviceKernels
from model_engine.llama import Architecture, Llama, rope_table
from model_engine.runner import Collect
from serving_core.block_keys import KeyChain, blocks_for
from serving_core.request import Request, Sampling, Token
from serving_core.scheduler import Chunk, Limits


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
    ) -> None:
        """Without a `recorder`, decode steps are padded just the same, and run eagerly."""
        self.stream = Stream(kernels.device)
        self._kernels, self._cache, self._recorder = kernels, cache, recorder
        self._limits, self._max_model_len = limits, max_model_len
        self._pieces = DevicePieces(cache, kernels)
        self.pieces: Pieces = self._pieces
        sizes = limits.batch_tokens, limits.seats, blocks_for(max_model_len, limits.block_size)
        with self.stream.current():
            self._batch = DeviceBatch(*sizes, kernels.device)
            self._picks = torch.zeros(limits.seats, records.PICK_WIDTH, device=kernels.device)
            rope = rope_table(config, max_model_len)
            self._model = Llama(Architecture.of(config), weights, rope, kernels, self._batch, cache)
        # Two steps can be under way, and each has its own host buffers.
        self._host_buffers = itertools.cycle(
            (
                DeviceBatch(*sizes, torch.device("cpu"), pinned=self.stream.cuda is not None),
                self.stream.host_buffer(*self._picks.shape, dtype=torch.float32),
            )
            for _ in range(2)
        )
        self._sampled_before: dict[Request, int] = {}
        self._buckets = buckets(limits.seats)
        self.graphs: dict[int, Step] = {}
        self.stream.mark().wait()

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        filled, landed = next(self._host_buffers)
        filled.fill(chunks, self._sampled_before)
        sampling = [(chunk.request, chunk.sampling) for chunk in chunks if chunk.sampling]
        self._sampled_before = {request: index for index, (request, _) in enumerate(sampling)}
        with self.stream.current():
            self._batch.upload(filled)
            if filled.samples < filled.tokens:
                self._step(filled.tokens, filled.samples)
            elif graph := self.graphs.get(rows := self._buckets[bisect.bisect_left(self._buckets, filled.tokens)]):
                graph()
            else:
                self._step(rows, rows)
            landed = landed[: len(sampling)].copy_(self._picks[: len(sampling)], non_blocking=True)
        end = self.stream.mark()

        def collect() -> list[Token | None]:
            end.wait()
            return records.read_picks(landed.numpy(), [how for _, how in sampling])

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
        self._pieces.prepare()

    def record_graphs(self) -> None:
        if self._recorder is None:
            return
        filled, _ = next(self._host_buffers)
        filled.fill([])  # every row is padding, so the cache stays as it is
        with self.stream.current():
            self._batch.upload(filled)
            record = self._recorder(self.stream)
            for rows in reversed(self._buckets):  # the smaller then fit in the scratch memory of the largest
                self.graphs[rows] = record(functools.partial(self._step, rows, rows))
        self.stream.mark().wait()

    def _step(self, rows: int, samples: int) -> None:
        batch, decodes = self._batch, min(rows, self._limits.seats)
        ids, before = batch.token_ids[:decodes], self._picks[:, records.TOKEN].index_select(0, batch.sources[:decodes])
        ids.copy_(torch.where(batch.follows[:decodes] != 0, before, ids))
        logits = self._model.forward(rows, samples)
        if samples:
            self._kernels.sample(logits, batch, self._picks[:samples])

    def _trial_chunk(self, length: int) -> Chunk:
        request = Request("", [0] * length, Sampling(1), KeyChain(b"", "", self._limits.block_size))
        return Chunk(request, 0, request.tokens, [0] * blocks_for(length, self._limits.block_size), request.sampling)
