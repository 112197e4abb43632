"""A checkpoint's tensors, fused and packed for a back end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from model_engine.architecture import Architecture
from model_engine.checkpoint import WeightSource
from model_engine.families import FAMILIES
from model_engine.kernels.interface import Kernels, Matrix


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
    def __init__(self, arch: Architecture, weights: WeightSource, kernels: Kernels[Matrix]) -> None:
        self._arch, self._family, self._weights, self._kernels = arch, FAMILIES[arch.model_type], weights, kernels

    def table(self, name: str) -> Matrix:
        return self._kernels.pack(self._weights.get(f"{name}.weight", self._arch.vocab_size, self._arch.hidden))

    def norm(self, name: str, width: int | None = None) -> Tensor:
        weight = self._weights.get(f"{name}.weight", width or self._arch.hidden)
        return weight.to(self._kernels.device, torch.float32) + self._family.norm_offset

    def layer(self, index: int) -> Layer[Matrix]:
        arch, family, at, pack = self._arch, self._family, f"model.layers.{index}", self._kernels.pack
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        qkv = {f"{at}.self_attn.{part}_proj": width for part, width in (("q", queries), ("k", keys), ("v", keys))}
        after_attention = self.norm(f"{at}.post_attention_layernorm")
        return Layer(
            self.norm(f"{at}.input_layernorm"),
            pack(*self._fused(qkv, arch.hidden, arch.attention_bias or family.qkv_bias)),
            self._head_norms(f"{at}.self_attn") if family.head_norms else None,
            pack(*self._fused({f"{at}.self_attn.o_proj": arch.hidden}, queries, arch.attention_bias)),
            self.norm(f"{at}.pre_feedforward_layernorm") if family.output_norms else after_attention,
            *(self._experts(at) if arch.experts and index in arch.experts.layers else self._mlp(at)),
            (after_attention, self.norm(f"{at}.post_feedforward_layernorm")) if family.output_norms else (None, None),
        )

    def _fused(self, widths: dict[str, int], depth: int, biased: bool = False) -> tuple[Tensor, Tensor | None]:
        """Projections of one input become one matrix."""
        weight = torch.cat([self._weights.get(f"{name}.weight", width, depth) for name, width in widths.items()])
        if not biased:
            return weight, None
        return weight, torch.cat([self._weights.get(f"{name}.bias", width) for name, width in widths.items()])

    def _head_norms(self, at: str) -> Tensor:
        arch = self._arch
        queries, keys = (self.norm(f"{at}.{part}_norm", arch.head_dim) for part in "qk")
        return torch.stack([queries * arch.query_scale] * arch.heads + [keys] * arch.kv_heads)

    def _mlp(self, at: str) -> tuple[Any, Matrix, Matrix]:
        arch, pack = self._arch, self._kernels.pack
        gate_up = {f"{at}.mlp.{part}_proj": arch.intermediate for part in ("gate", "up")}
        return (
            None,
            pack(*self._fused(gate_up, arch.hidden, arch.mlp_bias), gated=True, gelu=arch.gelu),
            pack(*self._fused({f"{at}.mlp.down_proj": arch.hidden}, arch.intermediate, arch.mlp_bias)),
        )

    def _experts(self, at: str) -> tuple[Any, Matrix, Matrix]:
        arch, experts, at = self._arch, self._arch.experts, f"{at}.{self._family.experts_at}"
        assert experts
        *gate_up, down = self._family.expert_parts

        def each(parts: list[str], width: int, depth: int) -> Iterator[Tensor]:
            for expert in range(experts.count):
                yield self._fused({f"{at}.experts.{expert}.{part}": width for part in parts}, depth)[0]

        stack = self._kernels.pack_stack
        return (
            self._kernels.pack(self._weights.get(f"{at}.gate.weight", experts.count, arch.hidden)),
            stack(each(gate_up, experts.width, arch.hidden), experts.count, gated=True, gelu=arch.gelu),
            stack(each([down], arch.hidden, experts.width), experts.count),
        )
