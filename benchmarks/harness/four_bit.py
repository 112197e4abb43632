"""Writes a model as a compressed-tensors W4A16 checkpoint, for the benchmarks that time four-bit weights.

It rounds to nearest, with no calibration, so it is for speed and not for quality. As in published checkpoints, the
embedding and the LM head stay in 16 bits.
"""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from model_engine.quantization.weight import SYMMETRIC_ZERO, pack_nibbles

GROUP_SIZE = 64  # 128 is more usual, but does not divide SmolLM2-135M's width

_LARGEST = 7
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
_QUANTIZATION_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
    "ignore": ["lm_head"],
}


@contextlib.contextmanager
def four_bit_copy(source: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        write_four_bit(source, Path(folder))
        yield Path(folder)


def write_four_bit(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for pattern in ("tokenizer*", "*_config.json", "*.jinja"):
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": _QUANTIZATION_CONFIG}))

    tensors = {}
    for path in source.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            tensors |= _quantized(name, tensor) if name.endswith("_proj.weight") else {name: tensor}
    save_file(tensors, target / "model.safetensors")


def _quantized(name: str, weight: Tensor) -> dict[str, Tensor]:
    if weight.shape[1] % GROUP_SIZE:
        raise ValueError(f"{name} has {weight.shape[1]} inputs, which groups of {GROUP_SIZE} do not divide.")
    groups = weight.float().unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(2) / _LARGEST).clamp(min=1e-4).to(weight.dtype)
    codes = (groups / scales[..., None]).round().clamp(-_LARGEST, _LARGEST) + SYMMETRIC_ZERO
    return {
        f"{name}_packed": pack_nibbles(codes.flatten(1).to(torch.uint8)).view(torch.int32),
        f"{name}_scale": scales,
        f"{name}_shape": torch.tensor(weight.shape),
    }
