"""Writes a quantized checkpoint of each kind, with the library that defines that kind.

python scripts/make_quantized.py MODEL OUT KIND...

MODEL is a folder, or `tiny` for the random model of tests/fixtures/quantized. Each KIND goes to OUT/KIND, with a
file `dequantized.json`: the SHA-256 of each matrix as the same library dequantizes it to float32.

The libraries are not Baton's dependencies, and need two environments of their own. See docs/quantization.md.
"""

import functools
import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

Matrices = dict[str, Tensor]  # by module, [outputs, inputs] in float32

GROUP_SIZE = 64  # SmolLM2-135M is 576 wide, which 128 does not divide
CALIBRATION_SAMPLES = 8
CALIBRATION_TOKENS = 256
AWQ_TOKENS = 64  # its search runs each layer twenty times


def write_tiny_model(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="!", pad_token="!").save_pretrained(folder)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, head_dim=32, tie_word_embeddings=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


def calibration_ids(source: Path) -> list[list[int]]:
    """From this repository's docs, which have nothing in common with the text of benchmarks/perplexity.py."""
    text = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    ids = AutoTokenizer.from_pretrained(source)(text).input_ids
    starts = range(0, CALIBRATION_SAMPLES * CALIBRATION_TOKENS, CALIBRATION_TOKENS)
    return [ids[start : start + CALIBRATION_TOKENS] for start in starts]


def tensors_by_module(folder: Path, marker: str) -> dict[str, dict[str, Tensor]]:
    """The stored tensors of each module that has one named `marker`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for path in folder.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            module, _, suffix = name.rpartition(".")
            modules.setdefault(module, {})[suffix] = tensor
    return {module: tensors for module, tensors in modules.items() if marker in tensors}


def transformers_fp8(source: Path, out: Path) -> Matrices:
    """transformers quantizes a whole model only on a GPU, so its operations are called here one matrix at a time."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(GROUP_SIZE, GROUP_SIZE), modules_to_not_convert=["lm_head"])
    quantizer = SimpleNamespace(quantization_config=settings)
    tensors = load_file(source / "model.safetensors")
    matrices = {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer)._quantize_one(name, tensors[name])
        matrix = Fp8Dequantize(quantizer)._dequantize_one(tensors[name], tensors[f"{name}_scale_inv"], torch.float32)
        matrices[name.removesuffix(".weight")] = matrix
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings.to_dict()}
    (out / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return matrices


def llm_compressor(source: Path, out: Path, *, presets: dict[str, list[str]], ignore: tuple[str, ...] = ()) -> Matrices:
    """Rounds to the nearest code. `presets` has the targets of each of the library's schemes."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {f"group_{name}": preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    for scheme in groups.values():
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = GROUP_SIZE
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore])
    oneshot(model=model, recipe=recipe, **(_dataset(source) if "FP8" in presets else {}))
    model.save_pretrained(out, save_compressed=True)

    matrices = {}
    for module, tensors in tensors_by_module(out, "weight_scale").items():
        scheme = model.get_submodule(module).quantization_scheme
        if tensors["weight_scale"].is_floating_point():
            tensors["weight_scale"] = tensors["weight_scale"].float()
        matrices[module] = BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]
    return matrices


def llm_compressor_act_order(source: Path, out: Path) -> Matrices:
    """Later releases of the library no longer write `weight_g_idx`, but the checkpoints are still in use."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = GROUP_SIZE
    model = AutoModelForCausalLM.from_pretrained(source, torch_dtype="auto")
    recipe = GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], actorder="group")
    oneshot(model=model, recipe=recipe, pipeline="basic", **_dataset(source))
    model.save_pretrained(out, save_compressed=True)

    matrices = {}
    for module, tensors in tensors_by_module(out, "weight_g_idx").items():
        tensors["weight_scale"] = tensors["weight_scale"].float()
        matrices[module] = PackedQuantizationCompressor().decompress_weight(tensors, scheme.weights)
    return matrices


def _dataset(source: Path) -> dict[str, Any]:
    from datasets import Dataset

    dataset = Dataset.from_dict({"input_ids": calibration_ids(source)})
    return {"dataset": dataset, "num_calibration_samples": CALIBRATION_SAMPLES, "max_seq_length": CALIBRATION_TOKENS}


def auto_awq(source: Path, out: Path) -> Matrices:
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(str(source), torch_dtype=torch.float32, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": GROUP_SIZE, "zero_point": True, "version": "GEMM"}
    tokenizer = AutoTokenizer.from_pretrained(source)
    sample = calibration_ids(source)[0][:AWQ_TOKENS]
    # On a CPU, its search leaves the first scale that it tries in the weights. Without duo_scaling, that scale is 1.
    search = {"duo_scaling": False, "apply_clip": False}
    model.quantize(tokenizer, settings, calib_data=[sample], max_calib_seq_len=AWQ_TOKENS, **search)
    model.model.half().config.torch_dtype = torch.float16
    model.save_quantized(str(out))
    return {
        module: dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, GROUP_SIZE).T
        for module, tensors in tensors_by_module(out, "qweight").items()
    }


def gptq_model(source: Path, out: Path, **settings: Any) -> Matrices:
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(bits=4, group_size=GROUP_SIZE, offload_to_disk=False, **settings)
    model = GPTQModel.load(str(source), config, device="cpu", dtype=torch.float32)
    samples = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in calibration_ids(source)]
    model.quantize(samples, batch_size=CALIBRATION_SAMPLES, backend=BACKEND.TORCH)
    model.model.half().config.dtype = torch.float16
    model.save(str(out))

    loaded = GPTQModel.load(str(out), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {
        name: loaded.get_submodule(name).float().dequantize_weight().T for name in tensors_by_module(out, "qweight")
    }


def _preset(name: str) -> Callable[[Path, Path], Matrices]:
    return functools.partial(llm_compressor, presets={name: ["Linear"]})


KINDS: dict[str, Callable[[Path, Path], Matrices]] = {
    "fp8-block": transformers_fp8,
    "ct-fp8-tensor": _preset("FP8"),
    "ct-fp8-channel": _preset("FP8_DYNAMIC"),
    "ct-fp8-block": _preset("FP8_BLOCK"),
    "ct-w4a16": _preset("W4A16"),
    "ct-w4a16-asym": _preset("W4A16_ASYM"),
    "ct-w4a16-act-order": llm_compressor_act_order,
    "ct-mxfp4": _preset("MXFP4A16"),
    "ct-mixed": functools.partial(
        llm_compressor,
        presets={"W4A16": ["Linear"], "FP8_DYNAMIC": ["re:.*self_attn.*proj"]},
        ignore=("re:.*down_proj",),
    ),
    "awq": auto_awq,
    "gptq": functools.partial(gptq_model, desc_act=False),
    "gptq-act-order": functools.partial(gptq_model, desc_act=True, act_group_aware=False, sym=False),
    "gptq-v2": functools.partial(gptq_model, desc_act=False, sym=False, format="gptq_v2"),
}


def sha256(matrix: Tensor) -> str:
    without_negative_zeros = matrix.detach().float().contiguous() + 0.0
    return hashlib.sha256(without_negative_zeros.numpy().tobytes()).hexdigest()


def write(kind: str, source: Path, out: Path, *, tiny: bool) -> None:
    out.mkdir(parents=True)
    hashes = {module: sha256(matrix) for module, matrix in KINDS[kind](source, out).items()}
    (out / "dequantized.json").write_text(json.dumps(hashes, indent=2, sort_keys=True) + "\n")
    if not tiny:
        for path in source.glob("tokenizer*.json"):
            shutil.copy(path, out)
        return
    for path in out.iterdir():  # a fixture keeps only the config and the layer's matrices
        if path.name not in ("config.json", "quantize_config.json", "model.safetensors", "dequantized.json"):
            path.unlink()
    weights = out / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(weights).items() if "_proj" in name}, weights)


def main(model: str, out: str, *kinds: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(model)
        if model == "tiny":
            source = Path(scratch)
            write_tiny_model(source)
        for kind in kinds:
            write(kind, source, Path(out, kind), tiny=model == "tiny")


if __name__ == "__main__":
    if len(sys.argv) < 4 or not set(sys.argv[3:]) <= set(KINDS):
        sys.exit(f"{__doc__}\nThe kinds: {' '.join(KINDS)}")
    main(*sys.argv[1:])
