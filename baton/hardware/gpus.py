"""The GPUs that this process may use, and how to divide them among workers."""

import ctypes
import importlib.util
import math
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from baton.settings import EngineSettings
from serving_core.errors import SetupError

DEFAULT_FRACTION = 0.9

_PROBE = str(Path(__file__).with_name("cuda_probe.py"))
_PROBE_TIMEOUT_S = 120  # a driver that is not kept loaded takes seconds for each GPU
_NO_DRIVER = "this machine has no NVIDIA driver (libcuda.so.1)"
_NO_CUDA_BUILD = "this build of torch has no CUDA"


@dataclass(frozen=True)
class GpuShare:
    """One rank's GPU, and the part of its memory that the rank may take."""

    # For CUDA_VISIBLE_DEVICES, the worker's own first. That makes it the default in every thread of every library,
    # while UCX and NCCL still see its peers' GPUs, and so can copy to them directly.
    visible: Sequence[str]
    memory_fraction: float


def resolve_device(
    settings: EngineSettings, count_gpus: Callable[[], tuple[int, str]]
) -> tuple[EngineSettings, list[str]]:
    """The settings with "cpu" or "cuda" as their device, and the GPUs to use, as CUDA_VISIBLE_DEVICES names them."""
    if _wants_cpu(settings):
        return replace(settings, device="cpu"), []
    count, why_none = count_gpus()
    if not count:
        if settings.device == "cuda":
            raise SetupError(f"--device cuda needs a GPU, but {why_none}. Fix that, or use --device cpu.")
        return replace(settings, device="cpu"), []

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return replace(settings, device="cuda"), [name.strip() for name in names[:count]]


def _wants_cpu(settings: EngineSettings) -> bool:
    if settings.device != "auto":
        return settings.device == "cpu"
    is_interpreted = settings.kernels == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return settings.kernels == "cpu" or is_interpreted


def share_gpus(gpus: Sequence[str], num_workers: int, settings: EngineSettings) -> list[GpuShare]:
    """Assign GPUs round-robin. Workers that share one divide its memory equally, unless told how much to take."""
    max_per_gpu = math.ceil(num_workers / len(gpus))
    if max_per_gpu > 1 and settings.transport == "nccl":
        raise SetupError(
            f"--transport nccl needs a GPU for each worker, and there are {len(gpus)} for {num_workers}. "
            "Leave --transport out, as the others work within one GPU."
        )
    fraction = settings.gpu_memory_fraction
    if fraction and max_per_gpu * fraction > 1:
        suggested = math.floor(100 * DEFAULT_FRACTION / max_per_gpu) / 100
        raise SetupError(
            f"{max_per_gpu} workers share a GPU, so each cannot have --gpu-memory-fraction {fraction:g} of it. "
            f"Lower it to {suggested:g}, or run fewer workers."
        )
    shares = []
    for worker in range(num_workers):
        index = worker % len(gpus)
        workers_on_gpu = len(range(index, num_workers, len(gpus)))
        shares.append(GpuShare(rotate_to_front(gpus, index), fraction or DEFAULT_FRACTION / workers_on_gpu))
    return shares


def rotate_to_front(gpus: Sequence[str], index: int) -> list[str]:
    return [*gpus[index:], *gpus[:index]]


def count_gpus_by_torch() -> tuple[int, str]:
    """How many GPUs torch can use, and the reason to give if that is none."""
    if not _has_driver():
        return 0, _NO_DRIVER
    import torch

    if not torch.version.cuda:
        return 0, _NO_CUDA_BUILD
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return count, "torch finds none (see nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES)"


def count_gpus_by_driver() -> tuple[int, str]:
    """As `count_gpus_by_torch`, without the seconds that importing torch takes.

    Another process asks the driver. Once started in this one, it would ignore a change to CUDA_VISIBLE_DEVICES.
    """
    if not _has_driver():
        return 0, _NO_DRIVER
    built_for = _cuda_version_of_torch()
    if not built_for:
        return 0, _NO_CUDA_BUILD
    try:
        command = [sys.executable, "-I", "-S", _PROBE]
        probe = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_PROBE_TIMEOUT_S)
        driver_version, count = map(int, probe.stdout.split()[-2:])
    except (subprocess.SubprocessError, ValueError) as error:
        raise SetupError(f"The NVIDIA driver did not answer: {error} See nvidia-smi, or use --device cpu.") from None
    driver_major = driver_version // 1000
    if driver_major < int(built_for.partition(".")[0]):  # within a major version, any driver will do
        return 0, f"torch is built for CUDA {built_for}, and the driver is for CUDA {driver_major}"
    return count, "the driver finds none (see nvidia-smi and CUDA_VISIBLE_DEVICES)"


def _cuda_version_of_torch() -> str | None:
    """`torch.version.cuda`, from that module alone."""
    package = importlib.util.find_spec("torch")
    assert package and package.origin
    version: str | None = runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]
    return version


def _has_driver() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False
