"""The command lines of the two servers."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx

from harness.server_process import BATON_READY_TEXT, VLLM_ON_LOOPBACK, Server, clean_environment
from race.traffic import MODEL_NAME

_SHARED_FLAGS = ["--load-format=dummy", f"--served-model-name={MODEL_NAME}", "--host=127.0.0.1"]
_BUNDLED_VLLM = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}  # the bundle has neither library


def baton(model: Path, flags: Sequence[str]) -> Server:
    command = [sys.executable, "-m", "baton", "up", str(model), *_SHARED_FLAGS, *flags]
    return Server(command, _one_gpu_environment(), shlex.join(["baton", "up", *flags]), BATON_READY_TEXT)


def vllm(model: Path, flags: Sequence[str], python: str | None) -> Server:
    """From `python` if it is named, else from the GPU bundle if that has it, else from this Python."""
    env = _one_gpu_environment() | VLLM_ON_LOOPBACK
    bundled = None if python else os.environ.get("GPU_BUNDLE_VLLM")
    stated = []
    if bundled:
        env["PYTHONPATH"] = os.pathsep.join([bundled, env["PYTHONPATH"]])
        env |= _BUNDLED_VLLM
        stated = [f"{name}={value}" for name, value in _BUNDLED_VLLM.items()]
    elif python:
        env.pop("PYTHONPATH", None)
    python = python or sys.executable
    env["PATH"] = os.pathsep.join([str(Path(python).parent), env["PATH"]])  # its compilers look for ninja there
    flags = ["--disable-uvicorn-access-log", *flags]
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *_SHARED_FLAGS, *flags]
    return Server(command, env, shlex.join([*stated, "vllm", "serve", *flags]))


def version_at(url: str) -> str:
    """Empty if the server does not tell it."""
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{url}/version", timeout=1, trust_env=False).raise_for_status().json()["version"]
    return ""


def _one_gpu_environment() -> dict[str, str]:
    env = clean_environment()
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return env
