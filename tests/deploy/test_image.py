"""What the Dockerfile's variables and steps do, tried without a Docker engine."""

import importlib.metadata
import inspect
import os
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.deploy.tools import DEPLOY, ROOT, Refused, run

DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")


def environment(root):
    """The image's variables, with its folders moved into `root`. Docker expands them as a shell does."""
    assignments = re.findall(r"(?m)^ENV (.*)", DOCKERFILE)[-1]
    assignments = re.sub(r"(?<=[=:])/", f"{root}/", assignments)
    return dict(line.split("=", 1) for line in run("sh", "-c", f"export {assignments}; env").splitlines())


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_a_driver_that_is_only_mounted_as_on_gke_is_found(tmp_path):
    driver = tmp_path / "usr/local/nvidia"
    program(driver / "bin/nvidia-smi", "echo GPU-mounted")
    (driver / "lib64").mkdir()
    run("cc", "-shared", "-xc", "-", "-o", driver / "lib64/libcuda.so.1", input="int mounted;")
    variables = environment(tmp_path)
    variables["PATH"] = ":".join(each for each in variables["PATH"].split(":") if each.startswith(str(tmp_path)))
    code = """if True:
        import ctypes, subprocess
        from triton.backends.nvidia import driver
        from baton.hardware import gpu_locks
        ctypes.CDLL("libcuda.so.1").mounted
        print(*gpu_locks.visible_gpu_uuids())
        subprocess.check_output = lambda command: b""  # the loader's cache has no driver there
        print(*driver.libcuda_dirs())
    """
    found = run(sys.executable, "-c", code, variables=variables, cwd=ROOT)
    assert found.split() == ["GPU-mounted", str(driver / "lib64")]


def test_all_that_a_gpu_start_keeps_is_in_the_cache_volume(tmp_path):
    code = """if True:
        import triton
        from huggingface_hub import constants
        print(triton.knobs.cache.dir, constants.HF_HUB_CACHE, constants.HF_ASSETS_CACHE)
    """
    variables = environment(tmp_path)
    folders = [*run(sys.executable, "-c", code, variables=variables).split(), variables["CUDA_CACHE_PATH"]]
    assert len(folders) == 4 and all(folder.startswith(f"{tmp_path}/cache/") for folder in folders)


def test_the_wheel_defers_to_the_loader_s_ucx_and_has_its_own_for_when_there_is_none(tmp_path):
    code = "import libucx; print(*(hasattr(library, 'installed') for library in libucx.load_library()))"
    variables = environment(tmp_path)
    assert set(run(sys.executable, "-c", code, variables=variables).split()) == {"False"}
    for name in ("ucs", "ucs_signal", "uct", "ucp"):
        run("cc", "-shared", "-xc", "-", "-o", tmp_path / f"lib{name}.so", input="int installed;")
    variables["LD_LIBRARY_PATH"] = str(tmp_path)
    assert set(run(sys.executable, "-c", code, variables=variables).split()) == {"True"}


def test_the_build_would_not_take_the_wheel_s_ucx_for_one_with_rdma():
    with pytest.raises(Refused, match=r"(?s)has self, tcp.*with no RDMA"):
        run(sys.executable, DEPLOY / "check_ucx.py")


def test_the_ucx_with_rdma_is_one_that_ucxx_accepts():
    version = re.search(r'"ucx ==([\d.]+)"', (DEPLOY / "install_ucx.py").read_text())[1]
    requirements = map(Requirement, importlib.metadata.requires("libucxx-cu13"))
    (accepted,) = (each.specifier for each in requirements if each.name == "libucx-cu13")
    assert version in accepted


@pytest.mark.parametrize(
    ("device", "channel", "has_wheels", "downloads", "warns"),
    [
        ("cuda", "mirror", False, True, False),
        ("cuda", "mirror", True, False, True),
        ("cuda", "none", False, False, True),
        ("cpu", "mirror", False, False, False),
    ],
)
def test_ucx_is_downloaded_only_for_a_cuda_image_with_internet(tmp_path, device, channel, has_wheels, downloads, warns):
    (step,) = re.findall(r"(?m)^RUN (.*install_ucx.*)", DOCKERFILE)
    step = re.sub(r" /(opt|wheels)/", rf" {tmp_path}/\1/", step)
    for name in ("pip", "python"):
        program(tmp_path / "bin" / name, f'echo {name} "$@"')
    (tmp_path / "wheels").mkdir()
    if has_wheels:
        (tmp_path / "wheels/torch.whl").touch()
    variables = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "DEVICE": device, "UCX_CHANNEL": channel}
    result = subprocess.run(["sh", "-c", step], env=variables, capture_output=True, text=True, check=True)
    assert ("install_ucx.py mirror" in result.stdout) == bool(result.stdout) == downloads
    assert ("has no RDMA" in result.stderr) == warns
    assert (tmp_path / "opt/ucx").is_dir()  # which the last stage copies


def test_each_file_that_the_image_copies_reaches_the_builder():
    copied = set(re.findall(r"(?m)^COPY (deploy/\S+)", DOCKERFILE))
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert copied and copied <= allowed


def test_the_build_compiles_the_cpu_kernels_by_a_function_that_exists():
    module, name = re.search(r"python -c 'from ([\w.]+) import (\w+); \2\(compile_here=True\)'", DOCKERFILE).groups()
    function = getattr(importlib.import_module(module), name)
    assert "compile_here" in inspect.signature(function).parameters
