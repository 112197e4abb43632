"""The projections of a layer that an adapter may change, and one rank's part of each."""

from dataclasses import dataclass

from model_engine.models.config import NativeConfig
from serving_core.sharding import Shard

WHOLE = Shard()


@dataclass(frozen=True)
class Projection:
    """One linear module of a layer."""

    name: str  # within its layer, such as "self_attn.q_proj"
    own_outputs: range
    own_inputs: range


def fused_projections(config: NativeConfig, layer: int, shard: Shard = WHOLE) -> dict[str, list[Projection]]:
    """The projections that make up each of a layer's matrices, by its name in `LayerWeights`. Experts have none."""
    hidden = range(config.hidden)
    queries = _dims_of(shard.range_of(config.heads), config.head_dim)
    keys = _dims_of(shard.kv_slice(config.layers, config.kv_heads).heads, config.head_dim)
    attention = {
        "qkv": [
            Projection("self_attn.q_proj", queries, hidden),
            Projection("self_attn.k_proj", keys, hidden),
            Projection("self_attn.v_proj", keys, hidden),
        ],
        "output": [Projection("self_attn.o_proj", hidden, queries)],
    }
    if config.experts and layer in config.experts.layers:
        return attention
    inner = shard.range_of(config.intermediate)
    return attention | {
        "gate_up": [Projection("mlp.gate_proj", inner, hidden), Projection("mlp.up_proj", inner, hidden)],
        "down": [Projection("mlp.down_proj", hidden, inner)],
    }


def module_name(layer: int, projection: Projection) -> str:
    """As transformers has it."""
    return f"model.layers.{layer}.{projection.name}"


def module_shapes(config: NativeConfig) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of every module that an adapter may change."""
    return {
        module_name(layer, projection): (len(projection.own_outputs), len(projection.own_inputs))
        for layer in range(config.layers)
        for projections in fused_projections(config, layer).values()
        for projection in projections
    }


def _dims_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)
