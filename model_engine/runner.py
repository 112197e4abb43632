"""The device side of a step: from chunks to sampled tokens."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from kv_transfer.host_pieces import HostPieces
from kv_transfer.transport import Pieces
from model_engine.batch import Batch
from model_engine.checkpoint import WeightSource
from model_engine.draws import draws_of
from model_engine.kernels.interface import Kernels
from model_engine.kv_cache import KVCache
from model_engine.model import build_model
from model_engine.parallel.group import ALONE, Group
from model_engine.sampler import sample_at, steer
from serving_core.block_keys import blocks_for
from serving_core.request import Token
from serving_core.step import Chunk, Limits

Collect = Callable[[], list[Token | None]]  # waits for a step's end; returns a token for each of its draws


class Runner(Protocol):
    runs_ahead: bool  # a step may be launched before the one before it is collected, and have chunks that follow it
    pieces: Pieces

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        """Start writing the chunks' KV into their blocks."""


class ModelRunner:
    """Computes on the calling thread, so there is nothing to gain by planning ahead."""

    runs_ahead = False

    def __init__(
        self,
        config: Any,
        weights: WeightSource,
        kernels: Kernels[Any],
        cache: KVCache,
        limits: Limits,
        max_model_len: int,
        group: Group = ALONE,
    ) -> None:
        self._cache = cache
        self.pieces: Pieces = HostPieces(cache.block_bytes, cache.by_head)
        self._batch = Batch(limits.batch_tokens, limits.seats, blocks_for(max_model_len, limits.block_size))
        self._model = build_model(config, weights, kernels, self._batch, cache, max_model_len, group)

    def run(self, chunks: Sequence[Chunk]) -> list[Token | None]:
        for source, target in (chunk.copy for chunk in chunks if chunk.copy):
            self._cache.block_bytes(target)[:] = self._cache.block_bytes(source)
        self._batch.fill(chunks)
        self._model.forward(self._batch.tokens)
        draws, most, tokens = draws_of(chunks), len(self._batch.sample_rows), []
        for start in range(0, len(draws), most):
            self._batch.want(group := draws[start : start + most])
            for draw, logits in zip(group, self._model.logits(len(group)).numpy(), strict=True):
                steered = steer(logits, how) if (how := draw.adjustment()) else None
                tokens.append(sample_at(logits, draw.sampling, draw.point, steered, draw.given))
        return tokens

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        return lambda: self.run(chunks)
