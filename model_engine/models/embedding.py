"""The embedding and the output layer, each rank of a stage with a run of the tokens."""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor

from model_engine.distributed import Group
from model_engine.kernels.interface import Kernels, Matrix
from model_engine.loading.weight_reader import Part, WeightReader
from model_engine.models.config import NativeConfig
from model_engine.runners.batch import Batch

_ALIGN = 64  # rows, as a GPU's products like


class Vocabulary(Generic[Matrix]):
    def __init__(
        self, arch: NativeConfig, reader: WeightReader, kernels: Kernels[Matrix], batch: Batch, group: Group
    ) -> None:
        shard, tp, samples = group.shard, group.shard.parallel_config.tp, len(batch.sample_rows)
        self._kernels, self._batch, self._group, self._size = kernels, batch, group, arch.vocab_size
        self._each = -(-arch.vocab_size // tp)
        self._first = shard.tp_rank * self._each
        # A divided table has the same height on every rank, and ends in zeros, for the tokens that others have.
        self._height = self._each if tp == 1 else (self._each // _ALIGN + 1) * _ALIGN
        self._load_tables(arch, reader)
        self.logits = (torch.empty if shard.is_last else torch.zeros)(
            samples, arch.vocab_size, dtype=kernels.dtype, device=kernels.device
        )
        if tp > 1:
            self._ids = torch.zeros_like(batch.token_ids)
            self._own, self._all = (
                self.logits.new_empty(samples, self._height),
                self.logits.new_empty(tp * samples * self._height),
            )

    def _load_tables(self, arch: NativeConfig, reader: WeightReader) -> None:
        shard = self._group.shard
        own_rows = range(arch.vocab_size)[self._first : self._first + self._each]

        def request(name: str) -> Callable[[], Tensor]:
            return reader.request(Part(name, (arch.vocab_size, arch.hidden), rows=own_rows))

        inputs, outputs = _names(arch, reader)
        if shard.parallel_config.pp > 1:
            if shard.stage == 0:
                self._embedding = self._pack(request(inputs)())
            if shard.is_last:
                self._head = self._pack(request(outputs)())
        elif inputs == outputs:
            self._embedding = self._head = self._pack(request(inputs)())
        else:
            take_embedding = request(inputs)
            take_head = request(outputs)
            if arch.tied_embeddings:
                self._pack_tied(take_embedding(), take_head())
            else:
                self._embedding = self._pack(take_embedding())
                self._head = self._pack(take_head())

    def _pack_tied(self, embedding: Tensor, head: Tensor) -> None:
        """As in transformers, two tables that differ stay apart whatever the config says. Some merges have such."""
        self._embedding = self._pack(embedding)
        self._head = self._embedding if torch.equal(embedding, head) else self._pack(head)

    def _pack(self, own: Tensor) -> Matrix:
        if len(own) < self._height:
            own = torch.nn.functional.pad(own, (0, 0, 0, self._height - len(own)))
        return self._kernels.pack(own)

    def embed(self, out: Tensor, scale: float) -> None:
        """Under tensor parallelism, the ranks' results are still to be added up."""
        ids = self._batch.token_ids
        if self._group.shard.parallel_config.tp > 1:
            self._kernels.host_callback(self._find_own, len(out))
            ids = self._ids
        self._kernels.embed(ids[: len(out)], self._embedding, out, scale)

    def score(self, normed: Tensor) -> None:
        """Fill `logits`."""
        if self._group.shard.parallel_config.tp == 1:
            self._kernels.linear(normed, self._head, self.logits[: len(normed)])
        else:
            self._kernels.linear(normed, self._head, self._own[: len(normed)])
            self._kernels.host_callback(self._join, len(normed))

    def _find_own(self, rows: int) -> None:
        places = self._batch.token_ids[:rows] - self._first
        self._ids[:rows] = places.masked_fill((places < 0) | (places >= self._each), self._height - 1)

    def _join(self, rows: int) -> None:
        parts = self._all[: self._group.shard.parallel_config.tp * rows * self._height].view(-1, rows, self._height)
        self._group.gather(self._own[:rows], parts)
        for part, out in zip(parts, self.logits[:rows].split(self._each, dim=1), strict=False):
            out[:] = part[:, : out.shape[1]]


def _names(arch: NativeConfig, reader: WeightReader) -> tuple[str, str]:
    """Of the embedding and the output layer. A checkpoint with tied tables may store either, or both."""
    inputs = "model.embed_tokens.weight"
    outputs = "lm_head.weight"
    if arch.tied_embeddings and not reader.has(outputs):
        return inputs, inputs
    if arch.tied_embeddings and not reader.has(inputs):
        return outputs, outputs
    return inputs, outputs
