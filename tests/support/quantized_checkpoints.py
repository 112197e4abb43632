"""Writes a tiny model with random codes in each stored format, and its twin with the same values in float32.

The packing here goes one nibble at a time. tests/fixtures/quantized has what the formats' own libraries write.
"""

import functools
import json
import shutil
import zlib

import torch
from safetensors.torch import load_file, save_file

from model_engine.quantization.weight import FP4_VALUES
from tests.support.tiny import make_tiny_model

GROUP = 64
# A dense layer and one of experts. Rows end in a short group, and two ranks cut every matrix within a group.
SIZES = {
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "head_dim": 32,
    "attention_bias": True,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "mlp_only_layers": [0],
}


def make_base_model(folder, **changes):
    return make_tiny_model(folder, torch.float32, model_type="qwen3_moe", **SIZES | changes)


def _words(nibbles, order=range(8)):
    """[rows, n] to int32 [rows, n / 8]. A word's i-th nibble is the `order[i]`-th of its eight."""
    nibbles = torch.nn.functional.pad(nibbles, (0, -nibbles.shape[1] % 8))
    return sum(nibbles[:, source::8] << 4 * place for place, source in enumerate(order)).int()


def _scales(rows, columns, size, dtype):
    return (size * (0.5 + torch.rand(rows, columns))).to(dtype)


def fp8(module, outputs, inputs, name="weight_scale", block=None, per_tensor=False, exponents=False):
    codes = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    height, width = block or (outputs if per_tensor else 1, inputs)
    scales = _scales(-(-outputs // height), -(-inputs // width), 0.002, torch.float32)
    if exponents:
        scales = scales.to(torch.float8_e8m0fnu)
    spread = scales.float().repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
    return {"weight": codes, name: scales.reshape(()) if per_tensor else scales}, codes.float() * spread


def _int4(module, outputs, inputs, group=GROUP, symmetric=True, act_order=False):
    groups = torch.arange(inputs) // (group or inputs)
    count = int(groups[-1]) + 1
    if act_order:  # projections of the same input share their order
        same_input = module if module.endswith(("o_proj", "down_proj")) else module.rpartition(".")[0]
        generator = torch.Generator().manual_seed(zlib.crc32(same_input.encode()))
        groups = groups[torch.randperm(inputs, generator=generator)]
    codes = torch.randint(16, (outputs, inputs))
    zeros = torch.full((outputs, count), 8) if symmetric else torch.randint(16, (outputs, count))
    scales = _scales(outputs, count, 0.03, torch.float16)
    return codes, zeros, scales, groups.int(), (codes - zeros[:, groups]) * scales.float()[:, groups]


def packed_int4(module, outputs, inputs, **options):
    codes, zeros, scales, groups, values = _int4(module, outputs, inputs, **options)
    tensors = {"weight_packed": _words(codes), "weight_scale": scales, "weight_shape": torch.tensor(codes.shape)}
    if not options.get("symmetric", True):
        tensors["weight_zero_point"] = _words(zeros.T).T
    if options.get("act_order"):
        tensors["weight_g_idx"] = groups
    return tensors, values


def gptq(module, outputs, inputs, version=1, **options):
    codes, zeros, scales, groups, values = _int4(module, outputs, inputs, **options)
    qzeros = _words(zeros.T) - (0x11111111 if version == 1 else 0)
    return {"qweight": _words(codes).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, values


def awq(module, outputs, inputs):
    codes, zeros, scales, _, values = _int4(module, outputs, inputs, symmetric=False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order), "scales": scales.T}, values


def mxfp4(module, outputs, inputs):
    codes = torch.randint(16, (outputs, inputs))
    exponents = torch.randint(122, 125, (outputs, inputs // 32))
    values = torch.tensor(FP4_VALUES)[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    return {"weight_packed": (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), "weight_scale": exponents.byte()}, values


def _stack_experts(tensors):
    """From a pair of tensors for each projection to gpt-oss's four for the layer."""
    prefix = "model.layers.1.mlp.experts"
    for source, target in (("weight_packed", "blocks"), ("weight_scale", "scales")):
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{prefix}.{index}.{name}_proj.{source}") for index in range(SIZES["num_experts"])]
            )
            for name in ("gate", "up", "down")
        )
        for name, stack in (("gate_up", torch.stack([gate, up], dim=2).flatten(1, 2)), ("down", down)):
            tensors[f"{prefix}.{name}_proj_{target}"] = stack.unflatten(2, (-1, 16)) if target == "blocks" else stack


def compressed_tensors(groups, ignore=("lm_head", "re:.*mlp.gate$")):
    """`groups` has each target's `weights`."""
    config_groups = {target: {"targets": [target], "weights": weights} for target, weights in groups.items()}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": config_groups,
        "ignore": list(ignore),
    }


W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
W8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
MX = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "modules_to_not_convert": None}
_block_fp8 = functools.partial(fp8, name="weight_scale_inv", block=(GROUP, GROUP))

# Each kind's config, and the writer for the modules whose names have these parts. The first that fits counts.
FORMATS = {
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, {"_proj": _block_fp8}),
    "fp8 exponents": (
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "modules_to_not_convert": ["model.layers.0.mlp"]},
        {"0.mlp": None, "_proj": functools.partial(_block_fp8, block=(128, 128), exponents=True)},
    ),
    "fp8 tensors": (
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
        {"_proj": functools.partial(fp8, per_tensor=True)},
    ),
    "w4a16": (compressed_tensors({"Linear": W4}), {"_proj": packed_int4}),
    "w4a16 act-order": (
        compressed_tensors({"Linear": W4 | {"symmetric": False, "actorder": "group"}}, ignore=[]),
        {"": functools.partial(packed_int4, symmetric=False, act_order=True)},
    ),
    "several groups": (
        compressed_tensors(
            {
                "Linear": MX,
                "re:.*self_attn": W8,
                "model.layers.0.mlp.down_proj": W4 | {"strategy": "channel", "group_size": None},
                "lm_head": W8 | {"strategy": "block", "block_structure": [48, 32]},
            },
            ignore=["re:.*mlp.gate$", "model.layers.1.self_attn.o_proj"],
        ),
        {
            "1.self_attn.o_proj": None,
            "self_attn": fp8,
            "layers.0.mlp.down_proj": functools.partial(packed_int4, group=None),
            "lm_head": functools.partial(fp8, block=(48, 32)),
            "_proj": mxfp4,
        },
    ),
    "awq": (AWQ | {"modules_to_not_convert": ["o_proj"]}, {"o_proj": None, "_proj": awq}),
    "gptq": (
        GPTQ | {"dynamic": {"-:.*0.self_attn": {}, "+:.*down_proj": {"group_size": -1}}},
        {"0.self_attn": None, "down_proj": functools.partial(gptq, group=None), "_proj": gptq},
    ),
    "gptq act-order": (
        GPTQ | {"sym": False, "desc_act": True, "lm_head": True},
        {"": functools.partial(gptq, symmetric=False, act_order=True)},
    ),
    "gptq v2": (
        GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
        {"_proj": functools.partial(gptq, symmetric=False, version=2)},
    ),
    "mxfp4 stacks": (
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"experts": mxfp4},
    ),
}


def write_quantized(base, folder, quantization_config, writers):
    """Returns the folders of the quantized model and of its twin."""
    torch.manual_seed(0)
    floats = load_file(base / "model.safetensors")
    stored = dict(floats)
    for name, weight in list(floats.items()):
        module = name.removesuffix(".weight")
        writer = next((writer for part, writer in writers.items() if part in module), None)
        if writer and weight.dim() == 2 and "embed_tokens" not in module:
            tensors, floats[name] = writer(module, *weight.shape)
            del stored[name]
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
    if quantization_config["quant_method"] == "mxfp4":
        _stack_experts(stored)

    quantized, twin = (shutil.copytree(base, folder / name) for name in ("quantized", "twin"))
    for target, tensors in ((quantized, stored), (twin, floats)):
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(contiguous, target / "model.safetensors", {"format": "pt"})
    edit_config(quantized, quantization_config=quantization_config)
    return quantized, twin


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
