"""Checkpoints with scales for fp8 KV, and what transformers computes when its keys and values are rounded by them."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from model_engine.kv_cache.fp8 import FP8
from tests.support.tiny import Judge


def telling_scales(layers, kv_heads):
    """[layer, keys or values, head]. All differ, and clip numbers at 1 to 3, so that a wrong one changes the answer."""
    count = layers * 2 * kv_heads
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return (torch.linspace(1, 3, count)[order] / 448).view(layers, 2, kv_heads)


def add_kv_scales(folder, scales, module="model.layers.{}.self_attn"):
    """As llm-compressor writes a scale for each head."""
    tensors = load_file(folder / "model.safetensors")
    for layer, (keys, values) in enumerate(scales):
        tensors[f"{module.format(layer)}.k_scale"] = keys.view(-1, 1, 1).clone()
        tensors[f"{module.format(layer)}.v_scale"] = values.view(-1, 1, 1).clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def rounding_cases():
    """Every finite e4m3, the ties between neighbours, the float32s on either side of those, and some out of range."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[1:] + exact[:-1]) / 2
    beyond = torch.tensor([1e-30, 449, 464, 480, 1e30, torch.inf, torch.nan])
    positive = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), beyond])
    return torch.cat([positive, -positive])  # 1024 in all


class Fp8KvJudge(Judge):
    def __init__(self, folder, scales):
        super().__init__(folder)

        def attention(module, query, key, value, *arguments, **options):
            key_scales, value_scales = scales[module.layer_idx, :, :, None, None]
            key = (key / key_scales).clamp(-448, 448).to(FP8).float() * key_scales
            value = (value / value_scales).clamp(-448, 448).to(FP8).float() * value_scales
            return sdpa_attention_forward(module, query, key, value, *arguments, **options)

        name = f"fp8_kv_{id(self)}"
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, sdpa_mask)
        self._model.set_attn_implementation(name)
