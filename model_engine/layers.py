"""A checkpoint's tensors, cut down to one rank's shard, fused, and packed for a back end."""

from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from model_engine.architecture import Architecture
from model_engine.checkpoint import WeightSource
from model_engine.families import FAMILIES
from model_engine.kernels.interface import Kernels, Matrix
from serving_core.sharding import Shard

_Span = tuple[int, range]  # a width, and this rank's share of it


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None  # [heads + kv_heads, head_dim]
    output: Matrix
    mlp_norm: Tensor
    router: Matrix | None  # with one, the next two are stacks of experts
    gate_up: Matrix
    down: Matrix
    output_norms: tuple[Tensor, Tensor] | tuple[None, None]  # of attention, and of the MLP


class Loader(Generic[Matrix]):
    def __init__(self, arch: Architecture, weights: WeightSource, kernels: Kernels[Matrix], shard: Shard) -> None:
        self._arch, self._family, self._weights, self._kernels = arch, FAMILIES[arch.model_type], weights, kernels
        self._shard = shard

    def norm(self, name: str, width: int | None = None) -> Tensor:
        weight = self._weights.get(f"{name}.weight", width or self._arch.hidden)
        return weight.to(self._kernels.device, torch.float32) + self._family.norm_offset

    def layer(self, index: int) -> Layer[Matrix]:
        arch, family, at, pack = self._arch, self._family, f"model.layers.{index}", self._kernels.pack
        heads, kv_heads = self._shard.of(arch.heads), self._shard.cut(arch.layers, arch.kv_heads).heads
        queries, keys = (
            (count * arch.head_dim, range(own.start * arch.head_dim, own.stop * arch.head_dim))
            for count, own in ((arch.heads, heads), (arch.kv_heads, kv_heads))
        )
        qkv = {f"{at}.self_attn.{part}_proj": rows for part, rows in (("q", queries), ("k", keys), ("v", keys))}
        after_attention = self.norm(f"{at}.post_attention_layernorm")
        return Layer(
            self.norm(f"{at}.input_layernorm"),
            pack(*self._by_outputs(qkv, arch.attention_bias or family.qkv_bias)),
            self._head_norms(f"{at}.self_attn", len(heads), len(kv_heads)) if family.head_norms else None,
            pack(*self._by_inputs(f"{at}.self_attn.o_proj", queries, arch.attention_bias)),
            self.norm(f"{at}.pre_feedforward_layernorm") if family.output_norms else after_attention,
            *(self._experts(at) if arch.experts and index in arch.experts.layers else self._mlp(at)),
            (after_attention, self.norm(f"{at}.post_feedforward_layernorm")) if family.output_norms else (None, None),
        )

    def _by_outputs(self, parts: dict[str, _Span], biased: bool = False) -> tuple[Tensor, Tensor | None]:
        """This rank's outputs of some projections of the residual, as one matrix."""

        def joined(kind: str, *depth: int) -> Tensor:
            wholes = ((self._weights.get(f"{name}.{kind}", width, *depth), own) for name, (width, own) in parts.items())
            return torch.cat([whole[own.start : own.stop] for whole, own in wholes])

        return joined("weight", self._arch.hidden), joined("bias") if biased else None

    def _by_inputs(self, name: str, inputs: _Span, biased: bool = False) -> tuple[Tensor, Tensor | None]:
        """A projection onto the residual. The ranks' results are added up, so only one has the bias."""
        (depth, own), hidden = inputs, self._arch.hidden
        bias = self._weights.get(f"{name}.bias", hidden) if biased and not self._shard.part else None
        return self._weights.get(f"{name}.weight", hidden, depth)[:, own.start : own.stop].contiguous(), bias

    def _head_norms(self, at: str, heads: int, kv_heads: int) -> Tensor:
        queries, keys = (self.norm(f"{at}.{part}_norm", self._arch.head_dim) for part in "qk")
        return torch.stack([queries * self._arch.query_scale] * heads + [keys] * kv_heads)

    def _mlp(self, at: str) -> tuple[Any, Matrix, Matrix]:
        arch, pack = self._arch, self._kernels.pack
        inner = arch.intermediate, self._shard.of(arch.intermediate)
        gate_up = self._by_outputs({f"{at}.mlp.{part}_proj": inner for part in ("gate", "up")}, arch.mlp_bias)
        down = self._by_inputs(f"{at}.mlp.down_proj", inner, arch.mlp_bias)
        return None, pack(*gate_up, gated=True, gelu=arch.gelu), pack(*down)

    def _experts(self, at: str) -> tuple[Any, Matrix, Matrix]:
        """Every rank has a part of every expert."""
        arch, experts, at = self._arch, self._arch.experts, f"{at}.{self._family.experts_at}"
        assert experts
        (*gate_up, down), inner = self._family.expert_parts, (experts.width, self._shard.of(experts.width))
        names, stack = [f"{at}.experts.{expert}" for expert in range(experts.count)], self._kernels.pack_stack
        gates = (self._by_outputs({f"{name}.{part}": inner for part in gate_up})[0] for name in names)
        return (
            self._kernels.pack(self._weights.get(f"{at}.gate.weight", experts.count, arch.hidden), exact=True),
            stack(gates, experts.count, gated=True, gelu=arch.gelu),
            stack((self._by_inputs(f"{name}.{down}", inner)[0] for name in names), experts.count),
        )
