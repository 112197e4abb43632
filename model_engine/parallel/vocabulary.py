"""The embedding and the output layer, each rank of a stage with a run of the tokens."""

from typing import Generic

import torch
from torch import Tensor

from model_engine.architecture import Architecture
from model_engine.batch import Batch
from model_engine.checkpoint import WeightSource
from model_engine.kernels.interface import Kernels, Matrix
from model_engine.parallel.group import Group

_ALIGN = 64  # rows, as a GPU's products like


class Vocabulary(Generic[Matrix]):
    def __init__(
        self, arch: Architecture, weights: WeightSource, kernels: Kernels[Matrix], batch: Batch, group: Group
    ) -> None:
        shard, tp, samples = group.shard, group.shard.degree.tp, len(batch.sample_rows)
        self._kernels, self._batch, self._group, self._size = kernels, batch, group, arch.vocab_size
        self._each = -(-arch.vocab_size // tp)
        self._first = shard.part * self._each
        # A divided table has the same height on every rank, and ends in zeros, for the tokens that others have.
        self._height = self._each if tp == 1 else (self._each // _ALIGN + 1) * _ALIGN

        def load(name: str) -> Matrix:
            own = weights.get(name, arch.vocab_size, arch.hidden)[self._first : self._first + self._each]
            return kernels.pack(own if tp == 1 else torch.nn.functional.pad(own, (0, 0, 0, self._height - len(own))))

        inputs, outputs = _names(arch, weights)
        if shard.stage == 0:
            self._embedding = load(inputs)
        if shard.is_last:
            self._head = self._embedding if shard.stage == 0 and inputs == outputs else load(outputs)
        self.logits = (torch.empty if shard.is_last else torch.zeros)(
            samples, arch.vocab_size, dtype=kernels.dtype, device=kernels.device
        )
        if tp > 1:
            self._ids = torch.zeros_like(batch.token_ids)
            self._own, self._all = (
                self.logits.new_empty(samples, self._height),
                self.logits.new_empty(tp * samples * self._height),
            )

    def embed(self, out: Tensor, scale: float) -> None:
        """Under tensor parallelism, the ranks' results are still to be added up."""
        ids = self._batch.token_ids
        if self._group.shard.degree.tp > 1:
            self._kernels.between(self._find_own, len(out))
            ids = self._ids
        self._kernels.embed(ids[: len(out)], self._embedding, out, scale)

    def score(self, normed: Tensor) -> None:
        """Fill `logits`."""
        if self._group.shard.degree.tp == 1:
            self._kernels.linear(normed, self._head, self.logits[: len(normed)])
        else:
            self._kernels.linear(normed, self._head, self._own[: len(normed)])
            self._kernels.between(self._join, len(normed))

    def _find_own(self, rows: int) -> None:
        places = self._batch.token_ids[:rows] - self._first
        self._ids[:rows] = places.masked_fill((places < 0) | (places >= self._each), self._height - 1)

    def _join(self, rows: int) -> None:
        parts = self._all[: self._group.shard.degree.tp * rows * self._height].view(-1, rows, self._height)
        self._group.gather(self._own[:rows], parts)
        for part, out in zip(parts, self.logits[:rows].split(self._each, dim=1), strict=False):
            out[:] = part[:, : out.shape[1]]


def _names(arch: Architecture, weights: WeightSource) -> tuple[str, str]:
    """As in transformers, two tables that differ stay apart whatever the config says. Merged fine-tunes have such."""
    inputs, outputs = names = "model.embed_tokens.weight", "lm_head.weight"
    if not arch.tied_embeddings:
        return names
    if not weights.has(outputs):
        return inputs, inputs
    if not weights.has(inputs):
        return outputs, outputs
    first, second = (weights.get(name, arch.vocab_size, arch.hidden) for name in names)
    return (inputs, inputs) if torch.equal(first, second) else names
