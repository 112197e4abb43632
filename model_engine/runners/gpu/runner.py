"""A runner that only queues work: an upload, the step or its graph, and one copy back.

Tokens are sampled on the device and stay there for the next step, so that step can be queued before this one has run.
Penalties, biases and `min_tokens` are applied there too. Only a grammar needs the last token on the host. The mask is
made while the step's layers run, and such draws are made after the others.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kv_transfer.transports.base import KVBuffers
from model_engine.distributed import ALONE, Group
from model_engine.kernels.interface import GpuRunnerKernels
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.gpu_buffers import GpuBuffers
from model_engine.loading.checkpoint import WeightSource
from model_engine.models.base import build_model
from model_engine.runners.base import Collect
from model_engine.runners.gpu.batch import GpuBatch
from model_engine.runners.gpu.cuda_graphs import Bucket, Buckets, RecordGraph, Step
from model_engine.runners.gpu.decode_splits import DecodeSplitter
from model_engine.runners.gpu.stream import Stream
from model_engine.sampling import gpu_records
from model_engine.sampling.gpu_logits import LogitsState
from model_engine.sampling.rows import SampleRow, sample_rows_of
from serving_core.kv.block_hash import BlockHasher, blocks_for
from serving_core.logits.processors import LogitsProcessor, Mask
from serving_core.request import Request
from serving_core.sampling import SamplingParams, Token
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk


class GpuRunner:
    runs_ahead = True

    def __init__(
        self,
        config: Any,
        weights: WeightSource,
        kernels: GpuRunnerKernels[Any],
        cache: GpuKVCache,
        scheduler_config: SchedulerConfig,
        max_model_len: int,
        recorder: Callable[[Stream], RecordGraph] | None = None,
        group: Group = ALONE,
    ) -> None:
        """Without a `recorder`, steps are padded just the same, and run eagerly."""
        self.stream = Stream(kernels.device)
        self._kernels, self._cache, self._recorder = kernels, cache, recorder
        self._limits, self._max_model_len = scheduler_config, max_model_len
        self._pieces = GpuBuffers(cache, kernels)
        self.kv_buffers: KVBuffers = self._pieces
        splitter = DecodeSplitter(max(1, kernels.parallel_programs // cache.shape.kv_heads), max_model_len)
        sizes = (
            scheduler_config.batch_tokens,
            scheduler_config.max_num_seqs,
            blocks_for(max_model_len, scheduler_config.block_size),
            splitter,
        )
        with self.stream.current():
            self._batch = GpuBatch(*sizes, kernels.device)
            self._picks = torch.zeros(scheduler_config.max_num_seqs, gpu_records.RESULT_WIDTH, device=kernels.device)
            self._state = LogitsState(scheduler_config.max_num_seqs, config.vocab_size, self.stream)
            self._model = build_model(config, weights, kernels, self._batch, cache, max_model_len, group)
        # Two steps can be under way, and each has its own host buffers.
        self._host_buffers = itertools.cycle(
            (
                GpuBatch(*sizes, torch.device("cpu"), pinned=self.stream.cuda is not None),
                self.stream.host_buffer(*self._picks.shape, dtype=torch.float32),
            )
            for _ in range(2)
        )
        self._sampled_before: dict[Request, int] = {}
        self._before = self.stream.record_event(), torch.empty(0)  # the last step's end and results
        self._buckets = Buckets(scheduler_config)
        self.graphs: dict[Bucket, Step] = {}
        self.stream.record_event().wait()

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        (filled, landed), draws = next(self._host_buffers), sample_rows_of(chunks)
        ordinary, others = [draw for draw in draws if draw.ordinary], [draw for draw in draws if not draw.ordinary]
        filled.fill(chunks, self._sampled_before)
        with self.stream.current():
            steered = [chunk.request for chunk in chunks if chunk.sampling and chunk.request.logits_processor]
            state_rows = self._state.update(steered)
            filled.set_samples(ordinary, state_rows)
            for source, target in (chunk.block_copy for chunk in chunks if chunk.block_copy):
                self._cache.data[:, :, target] = self._cache.data[:, :, source]
            self._batch.upload(filled)
            bucket = self._buckets.of(filled) or Bucket(filled.tokens, filled.samples, filled.launch_shape)
            if graph := self.graphs.get(bucket):
                graph()
            else:
                self._step(bucket)
            if steered:
                self._sample_masked(ordinary, self._picks)
            landed = landed[: len(ordinary)].copy_(self._picks[: len(ordinary)], non_blocking=True)
            landed_others = self._draw_others(others, state_rows) if others else landed[:0]
        end = self.stream.record_event()
        sampling = (chunk for chunk in chunks if chunk.sampling and chunk.sampling.choices == 1)
        self._sampled_before = {chunk.request: index for index, chunk in enumerate(sampling)}
        self._before = end, landed

        def collect() -> list[Token | None]:
            end.wait()
            usual = iter(gpu_records.read_results(landed.numpy(), [draw.sampling for draw in ordinary]))
            rest = iter(gpu_records.read_results(landed_others.numpy(), [draw.sampling for draw in others]))
            return [next(usual if draw.ordinary else rest) for draw in draws]

        return collect

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        return self.launch(chunks)()

    def resize_pool(self, blocks: int) -> None:
        """For start-up. The graphs hold the old pool's address, so they go too."""
        self.graphs = {}
        with self.stream.current():
            self._cache.resize(blocks)
        self.stream.record_event().wait()

    def warm_up(self, *, all_graphs: bool = True) -> None:
        """Record the graphs, and run a step of each size and a transfer's copies. Block 0 is overwritten.

        Afterwards every kernel is chosen and compiled, and torch holds all the memory that serving will ask of it.
        The largest graphs alone are enough to show how much that is.
        """
        self.record_graphs(all_graphs=all_graphs)  # first, as each capture empties the allocator's cache
        for tokens in _halvings(self._limits.batch_tokens):
            self._run_trial(tokens, requests=-(-tokens // self._max_model_len))
        for requests in _halvings(self._limits.max_num_seqs):
            self._run_trial(requests, requests)
        self._run_trial(self._limits.batch_tokens, self._limits.max_num_seqs)
        self._run_trial(self._limits.batch_tokens, requests=1)
        with self.stream.current():
            self._state.set_masks({0: np.zeros(self._state.masks.shape[1], np.uint8)})
        self.stream.record_event().wait()
        self._pieces.prepare()

    def record_graphs(self, *, all_graphs: bool = True) -> None:
        if self._recorder is None:
            return
        self.graphs = {}
        filled, _ = next(self._host_buffers)
        filled.fill([])  # every row is padding, so the cache stays as it is
        filled.set_samples([])
        with self.stream.current():
            self._batch.upload(filled)
            record = self._recorder(self.stream)
            # The smaller then fit in the scratch memory of the largest.
            for bucket in self._buckets.largest_first() if all_graphs else self._buckets.largest_of_each_kind():
                self.graphs[bucket] = record(functools.partial(self._step, bucket))
        self.stream.record_event().wait()

    def _step(self, bucket: Bucket) -> None:
        batch, rows, samples, decodes = self._batch, bucket.rows, bucket.samples, bucket.launch_shape.decodes
        batch.launch_shape = bucket.launch_shape
        ids, before = (
            batch.token_ids[:decodes],
            self._picks[:, gpu_records.TOKEN].index_select(0, batch.sources[:decodes]),
        )
        ids.copy_(torch.where(batch.follows[:decodes] != 0, before, ids))
        self._model.forward(rows)
        if samples:
            self._kernels.sample(self._model.logits(samples), batch, self._state, self._picks[:samples], masked=False)

    def _sample_masked(self, draws: Sequence[SampleRow], picks: Tensor) -> None:
        """Make those of the batch's draws that have a grammar."""
        if masks := {index: self._mask_of(draw) for index, draw in enumerate(draws) if draw.masked}:
            self._state.set_masks(masks)
            logits = self._model.last_logits(len(draws))
            self._kernels.sample(logits, self._batch, self._state, picks[: len(draws)], masked=True)

    def _mask_of(self, draw: SampleRow) -> Mask:
        if not draw.follows:
            return draw.mask([])
        assert draw.steered
        end, picks = self._before
        end.wait()
        return draw.mask([int(picks.numpy()[self._sampled_before[draw.steered], gpu_records.TOKEN])])

    def _draw_others(self, draws: Sequence[SampleRow], state_rows: Mapping[Request, int]) -> Tensor:
        """Prompt tokens' scores and stems' first tokens, a batch's worth at a time. Returns their picks on the host."""
        picks, most = self._picks.new_empty(len(draws), gpu_records.RESULT_WIDTH), self._limits.max_num_seqs
        for start in range(0, len(draws), most):
            self._batch.replace_samples(group := draws[start : start + most], state_rows, self.stream)
            # A copy, as a slice of `picks` might not be aligned as the kernel was compiled for.
            part = self._picks.new_empty(len(group), gpu_records.RESULT_WIDTH)
            self._kernels.sample(self._model.logits(len(group)), self._batch, self._state, part, masked=False)
            self._sample_masked(group, part)
            picks[start : start + most] = part
        return self.stream.host_buffer(*picks.shape, dtype=picks.dtype).copy_(picks, non_blocking=True)

    def _run_trial(self, tokens: int, requests: int) -> None:
        """A step of that many tokens, as far as the context allows, shared among that many requests."""
        requests = min(requests, self._limits.max_num_seqs)
        lengths = [min(self._max_model_len, (tokens + index) // requests) for index in range(requests)]
        plain = [self._trial_chunk(length, SamplingParams(1)) for length in lengths[:-1]]
        self.run(
            [*plain, self._trial_chunk(lengths[-1], SamplingParams(1, logit_bias=((0, 1.0),), num_resumed_tokens=1))]
        )

    def _trial_chunk(self, length: int, how: SamplingParams) -> Chunk:
        tokens, block_size = [0] * length, self._limits.block_size
        request = Request(
            "", tokens, how, BlockHasher(b"", "", block_size), logits_processor=LogitsProcessor.of(how, tokens)
        )
        return Chunk(request, 0, tokens, [0] * blocks_for(length, block_size), how)


def _halvings(most: int) -> list[int]:
    """`most`, and each power of two below it. Kernels are chosen for sizes rounded up to a power of two."""
    return [most, *(1 << bits for bits in reversed(range((most - 1).bit_length())))]
