"""Runs a step on the CPU: from chunks to sampled tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from kv_transfer.host_buffers import HostBuffers
from kv_transfer.transports.base import KVBuffers
from model_engine.distributed import ALONE, Group
from model_engine.kernels.interface import CpuRunnerKernels
from model_engine.kv_cache.cpu import CpuKVCache
from model_engine.loading.checkpoint import WeightSource
from model_engine.models.base import build_model
from model_engine.runners.base import Collect
from model_engine.runners.batch import Batch
from model_engine.sampling.rows import SampleRow, sample_rows_of
from model_engine.sampling.sampler import Floats, apply_logits_update, with_logprobs
from serving_core.kv.block_hash import blocks_for
from serving_core.sampling import Token
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk


class CpuRunner:
    """A `Runner` that computes on the calling thread, so it gains nothing by running ahead."""

    runs_ahead = False

    def __init__(
        self,
        hf_config: Any,
        weights: WeightSource,
        kernels: CpuRunnerKernels[Any],
        cache: CpuKVCache,
        scheduler_config: SchedulerConfig,
        max_model_len: int,
        group: Group = ALONE,
    ) -> None:
        self.kv_buffers: KVBuffers = HostBuffers(cache.block_bytes, cache.by_head)
        self._cache = cache
        self._kernels = kernels
        self._max_samples = scheduler_config.max_num_seqs
        max_blocks = blocks_for(max_model_len, scheduler_config.block_size)
        self._batch = Batch(scheduler_config.batch_tokens, scheduler_config.max_num_seqs, max_blocks)
        self._model = build_model(hf_config, weights, kernels, self._batch, cache, max_model_len, group)

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        return lambda: self.run(chunks)

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        self._copy_blocks(chunks)
        self._batch.fill(chunks)
        samples = sample_rows_of(chunks)
        output_rows = samples[-1].row + 1 if samples else 0
        tokens = []
        with self._kernels.deferred():
            self._model.forward(self._batch.tokens, output_rows)
            for start in range(0, len(samples), self._max_samples):
                tokens += self._sample(samples[start : start + self._max_samples])
        return tokens

    def _copy_blocks(self, chunks: Sequence[Chunk]) -> None:
        """Carry out the step's copies on write."""
        for chunk in chunks:
            if chunk.block_copy:
                source, target = chunk.block_copy
                self._cache.block_bytes(target)[:] = self._cache.block_bytes(source)

    def _sample(self, samples: Sequence[SampleRow]) -> list[Token | None]:
        self._batch.set_samples(samples)
        logits = self._model.logits(len(samples))
        raw_logits = self._process_logits(logits, samples)
        token_ids = self._kernels.sample_tokens(logits, samples)

        tokens: list[Token | None] = []
        for index, (sample, token_id) in enumerate(zip(samples, token_ids, strict=True)):
            if token_id < 0:  # the logits are not numbers
                tokens.append(None)
                continue
            if sample.prompt_token is not None:
                token_id = sample.prompt_token
            if sample.sampling.logprobs is None:
                tokens.append(Token(token_id))
            else:
                row = raw_logits.get(index, logits.numpy()[index])
                tokens.append(with_logprobs(token_id, row, sample.sampling.logprobs))
        return tokens

    def _process_logits(self, logits: Tensor, samples: Sequence[SampleRow]) -> dict[int, Floats]:
        """Apply the logits processors in place.

        Returns the changed rows as they were before, since logprobs are the model's own.
        """
        raw_logits = {}
        for index, sample in enumerate(samples):
            update = sample.logits_update()
            if not update:
                continue
            self._kernels.flush()  # so far, the passes that give the logits may only be queued
            row = logits.numpy()[index]
            if np.isfinite(row.max()):
                raw_logits[index] = row.copy()
                row[:] = apply_logits_update(row, update)
        return raw_logits
