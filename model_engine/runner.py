"""The device side of a step: from chunks to sampled tokens."""

from collections.abc import Sequence
from typing import Any, Protocol

from model_engine.batch import Batch
from model_engine.checkpoint import Weights
from model_engine.kernels.interface import Kernels
from model_engine.kv_cache import KVCache
from model_engine.llama import Architecture, Llama, rope_table
from model_engine.sampler import sample
from serving_core.block_keys import blocks_for
from serving_core.request import Token
from serving_core.scheduler import Chunk, Limits


class Runner(Protocol):
    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        """Write the chunks' KV into their blocks. Returns a token for each chunk that samples."""

    def block_bytes(self, block: int) -> memoryview: ...


class ModelRunner:
    def __init__(
        self, config: Any, weights: Weights, kernels: Kernels[Any], cache: KVCache, limits: Limits, max_model_len: int
    ) -> None:
        self._cache = cache
        self._batch = Batch(limits.batch_tokens, limits.seats, blocks_for(max_model_len, limits.block_size))
        rope = rope_table(config, max_model_len)
        self._model = Llama(Architecture.of(config), weights, rope, kernels, self._batch, cache)

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        self._batch.fill(chunks)
        rows = iter(self._model.forward().numpy())
        return [sample(next(rows), chunk.sampling, chunk.end) for chunk in chunks if chunk.sampling]

    def block_bytes(self, block: int) -> memoryview:
        return self._cache.block_bytes(block)
