"""Tables of RoPE's rotations."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from model_engine.models.config import layer_kinds


def rope_tables(config: Any, head_dim: int, positions: int, device: torch.device) -> list[Tensor]:
    """For each layer, [positions, head_dim]: cosines, then sines. Layers with the same RoPE share one."""
    kinds = [kind if kind in config.rope_parameters else None for kind in layer_kinds(config)]
    tables = {kind: _table(config, kind, head_dim, positions).to(device) for kind in set(kinds)}
    return [tables[kind] for kind in kinds]


def _table(config: Any, kind: str | None, head_dim: int, positions: int) -> Tensor:
    """The angles are rounded to float32, as in training."""
    rope = config.rope_parameters[kind] if kind else config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=kind)
    table = torch.empty(positions, head_dim)
    for rows, indices in zip(table.split(4096), torch.arange(positions).split(4096), strict=True):
        angles = (indices[:, None].float() * frequencies).double()
        rows[:] = torch.cat([angles.cos(), angles.sin()], dim=1) * scale
    return table
