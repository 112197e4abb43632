"""What is read from an adapter's folder, what is refused, and which folders may be read."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from model_engine.lora import files
from model_engine.lora.tensors import tensors_in
from serving_core.errors import InvalidAdapter
from tests.support.adapters import make_adapter, read

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
# As PEFT 0.22 writes them for plain LoRA.
UNUSED_SETTINGS = {
    "alora_invocation_tokens": None,
    "base_model_name_or_path": "any",
    "bias": "none",
    "fan_in_fan_out": False,
    "inference_mode": True,
    "init_lora_weights": True,
    "layers_to_transform": None,
    "loftq_config": {},
    "lora_bias": False,
    "lora_dropout": 0.05,
    "megatron_core": "megatron.core",
    "modules_to_save": None,
    "peft_version": "0.22.0",
    "qalora_group_size": 16,
    "task_type": "CAUSAL_LM",
    "use_dora": False,
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return make_adapter(tmp_path / "root" / "a", tiny_model).folder


def change_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def change_tensors(folder, changes):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)


def test_the_digest_follows_the_content_alone(tiny_model, folder, tmp_path):
    digest = read(folder, tiny_model).digest
    copy = shutil.copytree(folder, tmp_path / "copy")
    change_config(copy, **UNUSED_SETTINGS, target_modules="all-linear")
    config = copy / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert read(copy, tiny_model).digest == digest

    change_config(folder, alpha_pattern={"layers.1.mlp.up_proj": 17})
    change_tensors(copy, {f"{Q_PROJ}.lora_B.weight": torch.zeros(64, 8)})
    assert len({digest, read(folder, tiny_model).digest, read(copy, tiny_model).digest}) == 3


def test_an_adapter_that_peft_has_converted_to_plain_lora_keeps_the_settings_of_its_start(tiny_model, folder):
    digest = read(folder, tiny_model).digest
    change_config(folder, corda_config={"corda_method": "kpm"}, lora_ga_config={"scale": "stable"})
    assert read(folder, tiny_model).digest == digest


@pytest.mark.parametrize(("text", "outer"), [("model.language_model", "model."), ("language_model.model", "")])
def test_the_weights_for_a_vision_tower_are_skipped(tiny_model, folder, text, outer):
    digest = read(folder, tiny_model).digest
    path = folder / "adapter_model.safetensors"
    tensors = {name.replace("model.layers", f"{text}.layers"): each.clone() for name, each in load_file(path).items()}
    tower = f"base_model.model.{outer}vision_tower.vision_model.encoder.layers.0.self_attn.q_proj"
    vision = {f"{tower}.lora_A.weight": torch.ones(8, 4), f"{tower}.lora_B.weight": torch.ones(4, 8)}
    save_file(tensors | vision, path)
    assert read(folder, tiny_model).digest == digest
    save_file(vision, path)
    with pytest.raises(InvalidAdapter, match="no tensors for the text model"):
        read(folder, tiny_model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is true, which Baton does not implement"),
        ({"modules_to_save": ["lm_head"]}, 'modules_to_save is ["lm_head"]'),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"a_later_feature": 1}, "a_later_feature"),
        ({"bias": "all"}, 'bias is "all"'),
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"init_lora_weights": "pissa"}, "may change the base model"),
        ({"r": 0}, "r is 0"),
        ({"lora_alpha": float("nan")}, "lora_alpha is NaN"),
        ({"lora_alpha": 1e300}, "too large"),
        ({"r": 4}, "has shape [8, 112], but the model and adapter_config.json imply [4, 112]"),
        ({"rank_pattern": {"q_proj": 64}}, "Its rank is 64, but --max-lora-rank is 40"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"target_modules": ["q_proj"]}, "down_proj, which adapter_config.json does not target"),
        ({"exclude_modules": ".*v_proj"}, "v_proj, which adapter_config.json does not target"),
        ({"layers_to_transform": 0}, "layers.1.mlp.down_proj, which adapter_config.json does not target"),
        ({"layers_to_transform": [1]}, "layers.0.mlp.down_proj, which adapter_config.json does not target"),
    ],
)
def test_a_setting_that_would_be_misread_is_refused_by_name(tiny_model, folder, settings, message):
    change_config(folder, **settings)
    with pytest.raises(InvalidAdapter) as refusal:
        read(folder, tiny_model)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{Q_PROJ}.lora_magnitude_vector", torch.ones(64), "lora_magnitude_vector, which would go unused"),
        ("base_model.model.lm_head.lora_A.weight", torch.ones(8, 64), "lm_head, which would go unused"),
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(8, 257), "embed_tokens"),
        ("base_model.model.model.layers.2.mlp.up_proj.lora_A.weight", torch.ones(8, 64), "layers.2.mlp.up_proj, which"),
        ("base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight", torch.ones(8, 64), "experts.0.up_proj"),
        (f"{Q_PROJ}.lora_B.weight", None, "q_proj.lora_B is missing"),
        (f"{Q_PROJ}.lora_A.weight", torch.ones(8, 65), "It may be for another model"),
        (f"{Q_PROJ}.lora_A.weight", torch.ones(8, 64, dtype=torch.int8), "is I8"),
        (f"{Q_PROJ}.lora_A.weight", torch.full((8, 64), torch.inf), "not finite"),
        ("padding", torch.ones(2 << 20), "over the limit"),
    ],
)
def test_a_tensor_that_would_go_unused_or_be_misread_is_refused_by_name(tiny_model, folder, name, tensor, message):
    change_tensors(folder, {name: tensor})
    with pytest.raises(InvalidAdapter, match=message):
        read(folder, tiny_model)


def test_files_that_are_not_pefts_are_refused(tiny_model, folder):
    def assert_refused(message):
        with pytest.raises(InvalidAdapter, match=message):
            read(folder, tiny_model)

    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused("is damaged")
    save_file({}, weights)
    assert_refused("has no tensors")
    weights.rename(folder / "adapter_model.bin")
    assert_refused("is a pickle")
    os.mkfifo(weights)
    assert_refused("not a regular file")
    (folder / "adapter_config.json").write_text("[]")
    assert_refused("not a JSON object")
    (folder / "adapter_config.json").write_text("{")
    assert_refused("not valid JSON")
    shutil.rmtree(folder)
    assert_refused("No such file")


def with_header(contents, change):
    length = int.from_bytes(contents[:8], "little")
    header = change(contents[8 : 8 + length])
    return len(header).to_bytes(8, "little") + header + contents[8 + length :]


def test_the_tensors_are_those_that_safetensors_saved_and_are_not_copied():
    saved = {"a": torch.randn(3, 5).half(), "b": torch.randn(2, 3), "c": torch.randn(1, 7).bfloat16()}
    contents = bytearray(save(saved, {"format": "pt"}))
    unaligned = bytearray(with_header(contents, lambda header: header + b" "))
    torch.testing.assert_close(tensors_in(memoryview(unaligned)), saved, atol=0, rtol=0)
    views = tensors_in(memoryview(contents))
    torch.testing.assert_close(views, saved, atol=0, rtol=0)
    contents[:] = bytes(len(contents))
    assert not any(view.any() for view in views.values())


def test_bytes_that_do_not_fit_their_header_are_refused():
    contents = save({"a": torch.ones(2, 3), "b": torch.ones(2, 3)})
    changes = [(b"[2,3]", b"[2,2]"), (b"[2,3]", b"[-2,-3]"), (b"[24,48]", b"[0,24]"), (b"shape", b"size"), (b"{", b"")]
    damaged = [with_header(contents, lambda header, change=change: header.replace(*change)) for change in changes]
    damaged += [contents[:length] for length in range(len(contents))]
    damaged += [contents + b"\0", with_header(contents, lambda header: b"[]"), b"version https://git-lfs"]
    for each in damaged:
        with pytest.raises(InvalidAdapter, match="is damaged"):
            tensors_in(memoryview(bytearray(each)))


def test_nothing_outside_the_root_is_read(tiny_model, folder, tmp_path):
    root = folder.parent
    outside = shutil.copytree(folder, tmp_path / "root-2")
    (root / "inner").symlink_to("a")
    (tmp_path / "mount").symlink_to(root)
    for allowed in ("a", "a/../a", "inner", folder):
        assert read(Path(allowed), tiny_model, tmp_path / "mount").modules

    (root / "outer").symlink_to(outside)
    half = shutil.copytree(folder, root / "half")
    (half / "adapter_model.safetensors").unlink()
    (half / "adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    for refused in ("../root-2", "../missing", "a/../../root-2", outside, "outer", "half"):
        with pytest.raises(InvalidAdapter, match="leads out of --lora-dir"):
            read(Path(refused), tiny_model, root)
    with pytest.raises(InvalidAdapter, match="null character"):
        read(Path("a\0"), tiny_model, root)


def test_a_link_that_appears_after_the_check_is_not_followed(tiny_model, folder, tmp_path, monkeypatch):
    open_file = files._open_without_links

    def swap_then_open(path, flags):
        if not folder.is_symlink():
            folder.symlink_to(folder.rename(tmp_path / "outside"))
        return open_file(path, flags)

    monkeypatch.setattr(files, "_open_without_links", swap_then_open)
    with pytest.raises(InvalidAdapter, match="Cannot read a/adapter_config"):
        read(Path("a"), tiny_model, folder.parent)
