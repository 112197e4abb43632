"""The GPU bundle: its parts, its recipe, and the scripts that use it."""

import os
import random
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from baton.settings import DEFAULT_MODEL
from scripts import gpu_bundle, gpu_check, gpu_run
from scripts.bundle_parts import BundleError, find_parts, write_parts

PART_BYTES = 256 << 10
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
SIZES = {"baton": 100_000, "vllm": 300_000, "weights": 300_000}


def contents(layer, seed=0):
    return random.Random(f"{layer} {seed}").randbytes(SIZES[layer])


def build(folder, seed=0, python=THIS_PYTHON):
    layers = {layer: folder / "staging" / layer for layer in gpu_run.LAYERS}
    for layer, staging in layers.items():
        (staging / "site").mkdir(parents=True)
        (staging / "site" / "bundled.py").write_text(f"LAYER = {layer!r}")
        (staging / "data").write_bytes(contents(layer, seed))
    write_parts(layers, folder, PART_BYTES, python)
    return find_parts(folder)


@pytest.fixture
def bundle(tmp_path):
    (folder := tmp_path / "checkout" / ".gpu-bundle").mkdir(parents=True)
    return folder


def test_each_layer_is_unpacked_once_its_parts_have_arrived(tmp_path, bundle, capsys):
    first, second, third = build(tmp_path / "built")
    assert all(part.stat().st_size <= PART_BYTES for part in (first, second, third))

    shutil.copy(first, bundle)
    env = gpu_run.environment(bundle)
    assert env["HF_HUB_CACHE"] == str(bundle / "baton" / "hub") and "GPU_BUNDLE_VLLM" not in env
    assert capsys.readouterr().err.splitlines() == [
        f"note: The bundle lacks vLLM. Copy part-02 to {bundle}.",
        f"note: The bundle lacks SmolLM2's weights. Copy part-02, part-03 to {bundle}.",
    ]

    (bundle / "baton" / "cache").touch()
    shutil.copy(second, bundle)
    shutil.copy(third, bundle)
    env = gpu_run.environment(bundle)
    assert env["HF_HUB_CACHE"] == str(bundle / "weights" / "hub") and env["GPU_BUNDLE_VLLM"] == str(bundle / "vllm")
    assert all((bundle / layer / "data").read_bytes() == contents(layer) for layer in gpu_run.LAYERS)
    assert (bundle / "baton" / "cache").exists() and not capsys.readouterr().err


def test_a_new_build_replaces_what_the_old_one_unpacked(tmp_path, bundle):
    for seed in (0, 1):
        for part in build(tmp_path / str(seed), seed):
            shutil.copy(part, bundle)
        gpu_run.environment(bundle)
        assert (bundle / "vllm" / "data").read_bytes() == contents("vllm", seed)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: data[:50_000] + b"flaw" + data[50_004:]], ids=["cut", "changed"]
)
def test_a_damaged_part_is_named_and_never_unpacked(tmp_path, bundle, damage):
    first, *_ = build(tmp_path / "built")
    (bundle / first.name).write_bytes(damage(first.read_bytes()))
    with pytest.raises(BundleError, match="part-01 is damaged"):
        gpu_run.environment(bundle)
    assert not (bundle / "baton").exists()


def test_a_bundle_that_cannot_work_says_why(tmp_path, bundle):
    shutil.copy(build(tmp_path / "one")[1], bundle)
    with pytest.raises(BundleError, match=r"lacks Baton's packages.* Copy part-01 to"):
        gpu_run.environment(bundle)
    other = build(tmp_path / "other", python="3.99")
    shutil.copy(other[0], bundle)
    with pytest.raises(BundleError, match="different runs"):
        gpu_run.environment(bundle)
    shutil.copy(other[1], bundle)
    with pytest.raises(BundleError, match=r"is for Python 3\.99"):
        gpu_run.environment(bundle)


def test_make_finds_the_bundle_with_the_standard_library_alone(tmp_path, bundle):
    checkout = bundle.parent
    shutil.copy(build(tmp_path / "built")[0], bundle)
    shutil.copy(gpu_run.REPOSITORY / "Makefile", checkout)
    shutil.copytree(gpu_run.REPOSITORY / "scripts", checkout / "scripts")
    (checkout / "benchmarks").mkdir()
    (checkout / "benchmarks" / "gpu_race.py").write_text("import bundled, sys; print(bundled.LAYER, sys.argv[1:])")
    command = ["make", "-s", "gpu-race", f"PYTHON={sys.executable} -S", "ARGS=vllm"]
    assert subprocess.check_output(command, cwd=checkout, env={"PATH": os.defpath}, text=True) == "baton ['vllm']\n"


def test_the_bundled_redis_loads_only_its_own_libraries(tmp_path):
    gpu_bundle.copy_redis(tmp_path)
    env = {"PATH": str(tmp_path / "bin"), "LD_DEBUG": "libs"}
    result = subprocess.run(["redis-server", "--version"], env=env, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Redis server")
    after_the_shell = result.stderr.partition("transferring control: /bin/sh")[2]
    loaded = re.findall(r"calling init: (\S+)", after_the_shell)
    assert loaded and all(library.startswith(str(tmp_path)) for library in loaded)


def test_the_bundled_model_is_found_by_its_name_with_no_network(tmp_path):
    gpu_bundle.copy_model(tmp_path, with_weights=False)
    program = f"from huggingface_hub import hf_hub_download as get; print(get({DEFAULT_MODEL!r}, 'tokenizer.json'))"
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).startswith(str(tmp_path))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_each_dependency_is_on_the_machine_or_in_the_bundle_at_a_pinned_version():
    def names(requirements):
        return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}

    project = tomllib.loads((gpu_run.REPOSITORY / "pyproject.toml").read_text())["project"]
    bundled = names(gpu_bundle.RECIPE["baton"]["packages"])
    needed = names(project["dependencies"] + project["optional-dependencies"]["ucx"])
    assert not needed - bundled - names(gpu_bundle.RECIPE["machine"]["has"]), "Add it to scripts/gpu_bundle.toml."
    assert bundled <= names((gpu_run.REPOSITORY / "constraints.txt").read_text().split())


def test_gpu_check_sees_every_mark():
    """It looks in test files alone, so a mark that they took from elsewhere would hide their tests."""
    marked = {file for file in gpu_check.TESTS.rglob("*.py") if gpu_check.MARK.search(file.read_text())}
    assert marked == set(gpu_check.marked_files())
    assert gpu_check.TESTS / "e2e" / "test_readme_on_a_gpu.py" in marked
