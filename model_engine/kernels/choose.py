"""Picks a back end for this machine."""

from typing import Any

from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.cpu.host import missing_features
from model_engine.kernels.interface import Kernels
from model_engine.kernels.reference import ReferenceKernels
from serving_core.errors import SetupError


def choose_kernels(name: str, threads: int) -> Kernels[Any]:
    """`name` is "auto", "cpu" or "reference"."""
    missing = missing_features()
    if name == "cpu" and missing:
        raise SetupError(f"--kernels cpu needs {', '.join(missing)}, which this CPU lacks. Use --kernels reference.")
    return ReferenceKernels() if name == "reference" or missing else CpuKernels(threads)
