"""The tables of cosines and sines for rotary position embeddings (RoPE)."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model_engine.models.config import layer_types

_POSITIONS_AT_ONCE = 4096  # so that a long context's table is never in memory as float64


def rope_tables(hf_config: Any, head_dim: int, positions: int, device: torch.device) -> list[Tensor]:
    """For each layer, [positions, head_dim]: cosines, then sines. Layers with the same RoPE share one."""
    # A config gives either one set of parameters, or a set for each type of layer.
    types = [each if each in hf_config.rope_parameters else None for each in layer_types(hf_config)]
    tables = {each: _table(hf_config, each, head_dim, positions).to(device) for each in set(types)}
    return [tables[each] for each in types]


def _table(hf_config: Any, layer_type: str | None, head_dim: int, positions: int) -> Tensor:
    """The angles are rounded to float32, as in training."""
    rope = hf_config.rope_parameters[layer_type] if layer_type else hf_config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1.0 / rope["rope_theta"] ** exponents
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf_config, layer_type=layer_type)
    table = torch.empty(positions, head_dim)
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        end = min(start + _POSITIONS_AT_ONCE, positions)
        angles = (torch.arange(start, end)[:, None].float() * frequencies).double()
        table[start:end] = torch.cat([angles.cos(), angles.sin()], dim=1) * scale
    return table
