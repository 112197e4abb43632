"""The vector shape that the kernels are compiled for."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding

from serving_core.errors import SetupError


@dataclass(frozen=True)
class VectorShape:
    name: str
    lanes: int  # float32s in a register
    registers: int
    strip: int  # output columns of a linear layer that one work item computes

    @property
    def accumulators(self) -> int:
        """Registers that a tile may keep its sums in."""
        return self.registers * 3 // 4

    @property
    def panel(self) -> int:
        """Columns that are stored together: one register of 16-bit weights."""
        return 2 * self.lanes


SHAPES = {
    shape.name: shape
    for shape in (VectorShape("avx512", 16, 32, 64), VectorShape("avx2", 8, 16, 32), VectorShape("neon", 4, 32, 32))
}


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def missing_features() -> list[str]:
    features = {} if _is_arm() else binding.get_host_cpu_features()
    return [] if _is_arm() else [name for name in ("avx2", "fma", "f16c") if not features.get(name)]


def _host_shape() -> VectorShape:
    """BATON_VECTOR_SHAPE forces a shape. LLVM splits or joins vectors to fit, so any shape runs on any host."""
    if forced := os.environ.get("BATON_VECTOR_SHAPE"):
        if forced not in SHAPES:
            raise SetupError(f"BATON_VECTOR_SHAPE is {forced!r}. Use one of {', '.join(SHAPES)}, or unset it.")
        return SHAPES[forced]
    if _is_arm():
        return SHAPES["neon"]
    return SHAPES["avx512" if binding.get_host_cpu_features().get("avx512f") else "avx2"]


def _has_quick_pairs() -> bool:
    """On AMD, the only maker with SSE4a, the bfloat16 dot product does twice an FMA's work in the same time."""
    return SHAPE.name == "avx512" and all(map(binding.get_host_cpu_features().get, ("avx512bf16", "sse4a")))


SHAPE = _host_shape()
QUICK_PAIRS = not _is_arm() and _has_quick_pairs()
