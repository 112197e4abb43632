"""Every family's forward pass, written once over the kernel interface.

Under tensor parallelism a rank has some of the heads and of the MLP's width, and the ranks add their results up twice a
layer. In a pipeline it has some of the layers, and hands the residual on.
"""

import functools
from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor

from model_engine.distributed import Group
from model_engine.kernels.interface import Kernels, Matrix, Routing
from model_engine.kv_cache.spec import PagedKV
from model_engine.loading.checkpoint import WeightSource
from model_engine.loading.layer_loader import Layer, Loader
from model_engine.models.config import NativeConfig
from model_engine.models.embedding import Vocabulary
from model_engine.models.families import FAMILIES
from model_engine.runners.batch import Batch


class Decoder(Generic[Matrix]):
    def __init__(
        self,
        arch: NativeConfig,
        weights: WeightSource,
        ropes: Sequence[Tensor],
        kernels: Kernels[Matrix],
        batch: Batch,
        cache: PagedKV,
        group: Group,
    ) -> None:
        self._arch, self._ropes, self._kernels, self._batch, self._cache = arch, ropes, kernels, batch, cache
        self._embedding_scale = arch.hidden**0.5 if FAMILIES[arch.model_type].scaled_embeddings else 1.0
        self._group, self._shard = group, group.shard
        self._indices = group.shard.kv_slice(arch.layers, 1).layers
        with weights.reader() as reader:
            loader = Loader(arch, reader, kernels, group.shard)
            layers = [loader.layer(index) for index in self._indices]
            norm = loader.norm("model.norm")
            # The largest is taken first: a tensor is in memory twice while it is packed.
            self._vocabulary = Vocabulary(arch, reader, kernels, batch, group)
            self._layers = [take() for take in layers]
            self._norm = norm()
        torch.cuda.empty_cache()  # or what reading and packing have freed would count against the KV pool

        tokens, samples = len(batch.token_ids), len(batch.sample_rows)
        buffer = functools.partial(torch.empty, dtype=kernels.dtype, device=kernels.device)
        self._x, self._normed = buffer(tokens, arch.hidden), buffer(tokens, arch.hidden)
        heads = len(group.shard.range_of(arch.heads))
        self._qkv = buffer(tokens, (heads + 2 * cache.shape.kv_heads) * arch.head_dim)
        self._attended = buffer(tokens, heads * arch.head_dim)
        self._gated = buffer(tokens, len(group.shard.range_of(arch.intermediate)))
        self._router_logits = buffer(tokens, arch.experts.count if arch.experts else 0)
        self._logits = [self._vocabulary.logits[:rows] for rows in range(samples + 1)]  # slicing lets go of the GIL
        self._run_layers = kernels.capture(self._pass_layers, tokens)
        self._run_rest = kernels.capture(functools.partial(self._pass_from_attention, len(self._layers) - 1), tokens)
        self._run_head = kernels.capture(self._pass_head, samples)

    def forward(self, rows: int, wanted: int | None = None) -> None:
        self._run_layers(rows)
        # At least one row: its all-reduce is how rank 0 knows that the others have stored their keys and values.
        self._run_rest(rows if wanted is None or not self._shard.is_last else max(1, wanted))

    def logits(self, samples: int) -> Tensor:
        self._run_head(samples)
        return self.last_logits(samples)

    def last_logits(self, samples: int) -> Tensor:
        return self._logits[samples]

    def _pass_layers(self, rows: int) -> None:
        """Up to the last layer's keys and values, which is as far as a row that is not sampled need go."""
        kernels, arch = self._kernels, self._arch
        x, normed, qkv = self._x[:rows], self._normed[:rows], self._qkv[:rows]
        if self._shard.stage:
            kernels.host_callback(lambda rows: self._group.recv_prev(self._x[:rows]), rows)
        else:
            self._vocabulary.embed(x, self._embedding_scale)
            self._add_up(self._x, rows)
        kernels.rms_norm(x, self._layers[0].attention_norm, arch.norm_eps, normed)
        for index, layer in enumerate(self._layers):
            if index:
                self._pass_from_attention(index - 1, rows)
            kernels.linear(normed, layer.qkv, qkv)
            if layer.head_norms is not None:
                kernels.norm_heads(qkv, layer.head_norms, arch.norm_eps)
            kernels.rope_and_store(qkv, self._ropes[self._indices[index]], self._batch, self._cache, index)

    def _pass_from_attention(self, index: int, rows: int) -> None:
        layer, window, attended = self._layers[index], self._arch.windows[self._indices[index]], self._attended[:rows]
        self._kernels.attend(self._qkv[:rows], self._batch, self._cache, index, attended, window)
        self._add_product(attended, layer.output, layer.output_norms[0], layer.mlp_norm)
        is_last = layer is self._layers[-1]  # after which the head normalises only the rows that are sampled
        self._pass_mlp(layer, rows, None if is_last else self._layers[index + 1].attention_norm)
        if is_last and not self._shard.is_last:
            self._kernels.host_callback(lambda rows: self._group.send_next(self._x[:rows]), rows)

    def _pass_mlp(self, layer: Layer[Matrix], rows: int, next_norm: Tensor | None) -> None:
        kernels, normed, experts = self._kernels, self._normed[:rows], self._arch.experts
        if layer.router is None or experts is None:
            kernels.linear(normed, layer.gate_up, gated := self._gated[:rows])
            self._add_product(gated, layer.down, layer.output_norms[1], next_norm)
        else:
            kernels.linear(normed, layer.router, router_logits := self._router_logits[:rows])
            kernels.fused_moe(
                normed, Routing(router_logits, experts.chosen, experts.renormalised), layer.gate_up, layer.down
            )
            self._add_normed(rows, layer.output_norms[1], next_norm)

    def _add_product(self, inputs: Tensor, matrix: Matrix, own_norm: Tensor | None, next_norm: Tensor | None) -> None:
        """Add to the residual, and leave its norm in `normed`."""
        kernels, x, normed = self._kernels, self._x[: len(inputs)], self._normed[: len(inputs)]
        if own_norm is not None or self._shard.parallel_config.tp > 1:
            kernels.linear(inputs, matrix, normed)
            self._add_normed(len(inputs), own_norm, next_norm)
        elif next_norm is None:
            kernels.linear(inputs, matrix, x, add=True)
        else:
            kernels.add_and_norm(inputs, matrix, x, next_norm, self._arch.norm_eps, normed)

    def _add_normed(self, rows: int, own_norm: Tensor | None, next_norm: Tensor | None) -> None:
        """The same, for what is in `normed`."""
        kernels, x, normed, eps = self._kernels, self._x[:rows], self._normed[:rows], self._arch.norm_eps
        self._add_up(self._normed, rows)
        if own_norm is not None:
            kernels.rms_norm(normed, own_norm, eps, normed)
        kernels.add(normed, x)
        if next_norm is not None:
            kernels.rms_norm(x, next_norm, eps, normed)

    def _add_up(self, buffer: Tensor, rows: int) -> None:
        if self._shard.parallel_config.tp > 1:
            self._kernels.host_callback(lambda rows: self._group.all_reduce(buffer[:rows]), rows)

    def _pass_head(self, rows: int) -> None:
        """Before the last stage it does nothing, and what is sampled there is dropped."""
        if self._shard.is_last:
            normed = self._normed[:rows]
            self._kernels.rms_norm(self._x, self._norm, self._arch.norm_eps, normed, self._batch.sample_rows[:rows])
            self._vocabulary.score(normed)
