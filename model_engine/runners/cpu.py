"""The device side of a step: from chunks to sampled tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
from model_engine.sampling.sampler import apply_logits_update, with_logprobs
from serving_core.kv.block_hash import blocks_for
from serving_core.sampling import Token
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk


class CpuRunner:
    """Computes on the calling thread, so there is nothing to gain by planning ahead."""

    runs_ahead = False

    def __init__(
        self,
        config: Any,
        weights: WeightSource,
        kernels: CpuRunnerKernels[Any],
        cache: CpuKVCache,
        scheduler_config: SchedulerConfig,
        max_model_len: int,
        group: Group = ALONE,
    ) -> None:
        self._cache, self._kernels = cache, kernels
        self.kv_buffers: KVBuffers = HostBuffers(cache.block_bytes, cache.by_head)
        self._batch = Batch(
            scheduler_config.batch_tokens,
            scheduler_config.max_num_seqs,
            blocks_for(max_model_len, scheduler_config.block_size),
        )
        self._model = build_model(config, weights, kernels, self._batch, cache, max_model_len, group)

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        for source, target in (chunk.block_copy for chunk in chunks if chunk.block_copy):
            self._cache.block_bytes(target)[:] = self._cache.block_bytes(source)
        self._batch.fill(chunks)
        draws, most, tokens = sample_rows_of(chunks), len(self._batch.sample_rows), []
        with self._kernels.deferred():
            self._model.forward(self._batch.tokens, draws[-1].row + 1 if draws else 0)
            for start in range(0, len(draws), most):
                tokens += self._sample(draws[start : start + most])
        return tokens

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        return lambda: self.run(chunks)

    def _sample(self, draws: Sequence[SampleRow]) -> list[Token | None]:
        self._batch.set_samples(draws)
        logits = self._model.logits(len(draws))
        own = {}  # of the rows that are steered, as logprobs are the model's own
        for row, draw in enumerate(draws):
            if how := draw.adjustment():
                self._kernels.flush()
                if np.isfinite((scores := logits.numpy()[row]).max()):
                    own[row] = scores.copy()
                    scores[:] = apply_logits_update(scores, how)
        tokens: list[Token | None] = []
        for row, (draw, drawn) in enumerate(zip(draws, self._kernels.sample_tokens(logits, draws), strict=True)):
            token, logprobs = drawn if draw.given is None else draw.given, draw.sampling.logprobs
            if drawn < 0 or logprobs is None:
                tokens.append(None if drawn < 0 else Token(token))
            else:
                tokens.append(with_logprobs(token, own.get(row, logits.numpy()[row]), logprobs))
        return tokens
