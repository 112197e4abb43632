"""A checkpoint's tensors, cut down to one rank's shard, fused, and packed for a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

import torch
from torch import Tensor

from model_engine.kernels.interface import Kernels, Matrix
from model_engine.loading.weight_reader import Part, WeightReader
from model_engine.models.config import NativeConfig
from model_engine.models.families import FAMILIES
from serving_core.sharding import Shard


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    """One rank's weights of one layer."""

    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None  # [heads + kv_heads, head_dim]
    output: Matrix
    mlp_norm: Tensor
    router: Matrix | None  # with one, the next two are stacks of experts
    gate_up: Matrix
    down: Matrix
    output_norms: tuple[Tensor, Tensor] | tuple[None, None]  # of attention, and of the MLP


@dataclass(frozen=True)
class _Span:
    """A width, and this rank's share of it."""

    width: int
    own: range


_Fields = dict[str, Callable[[], Any]]  # for some fields of a `Layer`, the function that gives each


class Loader(Generic[Matrix]):
    """Each method requests tensors from the reader, and returns a function that takes and packs them."""

    def __init__(self, arch: NativeConfig, reader: WeightReader, kernels: Kernels[Matrix], shard: Shard) -> None:
        self._arch = arch
        self._family = FAMILIES[arch.model_type]
        self._reader = reader
        self._kernels = kernels
        self._shard = shard

    def norm(self, name: str, width: int | None = None) -> Callable[[], Tensor]:
        weight = self._reader.request(Part(f"{name}.weight", (width or self._arch.hidden,)))
        return lambda: weight().to(self._kernels.device, torch.float32) + self._family.norm_offset

    def layer(self, index: int) -> Callable[[], Layer[Matrix]]:
        at = f"model.layers.{index}"
        has_experts = self._arch.experts and index in self._arch.experts.layers
        fields = self._norms(at)
        fields |= self._attention(f"{at}.self_attn")
        fields |= self._experts(f"{at}.{self._family.experts_at}") if has_experts else self._mlp(f"{at}.mlp")
        return lambda: Layer(**{name: take() for name, take in fields.items()})

    def _norms(self, at: str) -> _Fields:
        fields: _Fields = {"attention_norm": self.norm(f"{at}.input_layernorm")}
        after_attention = self.norm(f"{at}.post_attention_layernorm")
        if not self._family.output_norms:
            return fields | {"mlp_norm": after_attention, "output_norms": lambda: (None, None)}
        before_mlp = self.norm(f"{at}.pre_feedforward_layernorm")
        after_mlp = self.norm(f"{at}.post_feedforward_layernorm")
        return fields | {"mlp_norm": before_mlp, "output_norms": lambda: (after_attention(), after_mlp())}

    def _attention(self, at: str) -> _Fields:
        arch = self._arch
        heads = self._shard.range_of(arch.heads)
        kv_heads = self._shard.kv_slice(arch.layers, arch.kv_heads).heads
        queries = self._span_of_heads(arch.heads, heads)
        keys = self._span_of_heads(arch.kv_heads, kv_heads)
        projections = {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys}
        return {
            "qkv": self._column_parallel(projections, biased=arch.attention_bias or self._family.qkv_bias),
            "head_norms": self._head_norms(at, len(heads), len(kv_heads)),
            "output": self._row_parallel(f"{at}.o_proj", queries, biased=arch.attention_bias),
        }

    def _span_of_heads(self, heads: int, own: range) -> _Span:
        head_dim = self._arch.head_dim
        return _Span(heads * head_dim, range(own.start * head_dim, own.stop * head_dim))

    def _head_norms(self, at: str, heads: int, kv_heads: int) -> Callable[[], Tensor | None]:
        if not self._family.head_norms:
            return lambda: None
        queries = self.norm(f"{at}.q_norm", self._arch.head_dim)
        keys = self.norm(f"{at}.k_norm", self._arch.head_dim)
        return lambda: torch.stack([queries() * self._arch.query_scale] * heads + [keys()] * kv_heads)

    def _mlp(self, at: str) -> _Fields:
        arch = self._arch
        inner = _Span(arch.intermediate, self._shard.range_of(arch.intermediate))
        projections = {f"{at}.gate_proj": inner, f"{at}.up_proj": inner}
        return {
            "router": lambda: None,
            "gate_up": self._column_parallel(projections, biased=arch.mlp_bias, gated=True),
            "down": self._row_parallel(f"{at}.down_proj", inner, biased=arch.mlp_bias),
        }

    def _experts(self, at: str) -> _Fields:
        """Every rank has a part of every expert."""
        arch = self._arch
        experts = arch.experts
        assert experts
        gate, up, down = self._family.expert_parts
        inner = _Span(experts.width, self._shard.range_of(experts.width))
        names = [f"{at}.experts.{expert}" for expert in range(experts.count)]
        router = self._reader.request(Part(f"{at}.gate.weight", (experts.count, arch.hidden)))
        gate_ups = [self._own_outputs({f"{name}.{gate}": inner, f"{name}.{up}": inner}) for name in names]
        downs = [self._own_inputs(f"{name}.{down}", inner) for name in names]
        pack_stack = self._kernels.pack_stack
        return {
            "router": lambda: self._kernels.pack(router(), exact=True),
            "gate_up": lambda: pack_stack((take() for take in gate_ups), experts.count, gated=True, gelu=arch.gelu),
            "down": lambda: pack_stack((take() for take in downs), experts.count),
        }

    def _column_parallel(
        self, projections: dict[str, _Span], *, biased: bool, gated: bool = False
    ) -> Callable[[], Matrix]:
        """This rank's outputs of some projections of the residual, as one matrix."""
        weight = self._own_outputs(projections)
        biases = [Part(f"{name}.bias", (span.width,), rows=span.own) for name, span in projections.items()]
        bias = self._reader.request(*biases) if biased else lambda: None
        return lambda: self._kernels.pack(weight(), bias(), gated=gated, gelu=gated and self._arch.gelu)

    def _row_parallel(self, name: str, inputs: _Span, *, biased: bool) -> Callable[[], Matrix]:
        """A projection onto the residual. The ranks' results are added up, so only one has the bias."""
        weight = self._own_inputs(name, inputs)
        has_bias = biased and self._shard.tp_rank == 0
        bias = self._reader.request(Part(f"{name}.bias", (self._arch.hidden,))) if has_bias else lambda: None
        return lambda: self._kernels.pack(weight(), bias())

    def _own_outputs(self, projections: dict[str, _Span]) -> Callable[[], Tensor]:
        hidden = self._arch.hidden
        parts = [Part(f"{name}.weight", (span.width, hidden), rows=span.own) for name, span in projections.items()]
        return self._reader.request(*parts)

    def _own_inputs(self, name: str, inputs: _Span) -> Callable[[], Tensor]:
        return self._reader.request(Part(f"{name}.weight", (self._arch.hidden, inputs.width), columns=inputs.own))
