"""Reads from a config all that a model's arithmetic depends on, and refuses by name what Baton does not implement."""

import json
from dataclasses import dataclass
from typing import Any

from model_engine.models.families import FAMILIES
from serving_core.errors import SetupError

_FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # others change with a request's length, and so cannot be cached
_KINDS = ("full_attention", "sliding_attention")
_GELU = {"silu": False, "gelu_pytorch_tanh": True}
_NOT_OWN = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
_NOT_ARITHMETIC = ("_name_or_path", "transformers_version", "architectures", "use_cache")


@dataclass(frozen=True)
class ModelShape:
    """What the engine must know of any model, whichever code runs it. It is part of the fingerprint."""

    model_type: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    windows: tuple[int | None, ...]  # for each layer, the positions that a token sees if not all


@dataclass(frozen=True)
class TransformersConfig(ModelShape):
    """A model that transformers' code runs."""

    config: str


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    width: int
    renormalised: bool  # the chosen ones' shares are scaled to add up to 1
    layers: tuple[int, ...]


@dataclass(frozen=True)
class NativeConfig(ModelShape):
    """A model that Baton's own code runs."""

    intermediate: int
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    gelu: bool  # else SiLU
    query_scale: float  # beside the usual one over the square root of `head_dim`
    experts: Experts | None
    rope: str

    @property
    def layer_weights(self) -> int:
        """In one layer's matrices, on average."""
        mlps = self.layers * self.intermediate
        if experts := self.experts:
            mlps += len(experts.layers) * (experts.count * experts.width - self.intermediate)
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * mlps // self.layers)

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + (1 if self.tied_embeddings else 2) * self.vocab_size * self.hidden

    @classmethod
    def of(cls, config: Any) -> "NativeConfig":
        arch = model_shape_of(config)
        assert isinstance(arch, NativeConfig), config.model_type
        return arch


def model_shape_of(config: Any) -> ModelShape:
    """An `NativeConfig` where Baton's own code can run the model, and otherwise a `TransformersConfig`."""
    outline = _outline(config)
    activation = getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None)
    is_own = config.model_type in FAMILIES and activation in _GELU
    if not is_own or any(getattr(config, name, None) for name in _NOT_OWN):
        fields = {name: value for name, value in config.to_dict().items() if name not in _NOT_ARITHMETIC}
        return TransformersConfig(**outline, config=json.dumps(fields, sort_keys=True, default=str))
    return NativeConfig(
        **outline,
        intermediate=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        attention_bias=config.model_type not in ("mistral", "mixtral", "qwen2") and config.attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        gelu=_GELU[str(activation)],
        query_scale=(outline["head_dim"] / getattr(config, "query_pre_attn_scalar", outline["head_dim"])) ** 0.5,
        experts=_experts(config),
        rope=json.dumps(config.rope_parameters, sort_keys=True),
    )


def layer_kinds(config: Any) -> list[str]:
    usual = _KINDS[bool(getattr(config, "sliding_window", None))]
    return list(getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers)


def _outline(config: Any) -> dict[str, Any]:
    if quantised := getattr(config, "quantization_config", None):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        raise SetupError(
            f"This model is quantised ({method or 'by an unnamed method'}), which Baton does not read. "
            "Use its float32, float16 or bfloat16 checkpoint."
        )
    if not config.is_encoder_decoder and hasattr(config, "text_config"):
        raise SetupError(
            f"A {config.model_type!r} model is multimodal. Baton runs only Gemma 3's text part, and text models."
        )
    if config.is_encoder_decoder or not hasattr(config, "num_attention_heads"):
        raise SetupError(
            f"A {config.model_type!r} model is not a decoder with attention, which is all that Baton runs."
        )
    kinds, ropes = layer_kinds(config), getattr(config, "rope_parameters", None) or {}
    if strange := next((kind for kind in kinds if kind not in _KINDS), None):
        raise SetupError(f"This model has {strange!r} layers. Baton has {' and '.join(_KINDS)}.")
    for rope in (ropes.get(kind, ropes) or {} for kind in set(kinds)):
        if rope.get("rope_type", "default") not in _FIXED_ROPES:
            raise SetupError(f"This model's rope_type is {rope['rope_type']!r}. Baton has {', '.join(_FIXED_ROPES)}.")
    heads = config.num_attention_heads
    kv_heads = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None) or heads
    if heads % kv_heads:
        raise SetupError("This model's num_attention_heads is not a multiple of its num_key_value_heads.")
    if not (positions := getattr(config, "max_position_embeddings", None)):
        raise SetupError(f"This {config.model_type!r} model has no max_position_embeddings. Baton has no ALiBi.")
    if ropes.get("rope_type") == "yarn" and ropes.get("factor"):  # Qwen's advice is to add YaRN and change no more
        positions = max(positions, int(ropes["factor"] * ropes.get("original_max_position_embeddings", 0)))
    family = FAMILIES.get(config.model_type)
    window = getattr(config, "sliding_window", None) if family is None or family.windows else None
    return {
        "model_type": config.model_type,
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "vocab_size": config.vocab_size,
        "max_positions": positions,
        "windows": tuple(window if kind == "sliding_attention" else None for kind in kinds),
    }


def _experts(config: Any) -> Experts | None:
    layers = range(config.num_hidden_layers)
    if config.model_type == "mixtral":
        return Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, (*layers,))
    if config.model_type == "qwen3_moe" and config.num_experts:
        step, dense = config.decoder_sparse_step, config.mlp_only_layers
        sparse = tuple(layer for layer in layers if layer not in dense and (layer + 1) % step == 0)
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return Experts(*sizes, config.norm_topk_prob, sparse)
    return None
