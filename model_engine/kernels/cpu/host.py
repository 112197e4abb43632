"""The vector shape that the kernels are compiled for."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding

from serving_core.errors import SetupError


@dataclass(frozen=True)
class VectorShape:
    """An instruction set's vector registers, and the sizes that follow from them."""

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
    """What the kernels need and this CPU lacks."""
    if _is_arm():
        return []
    features = binding.get_host_cpu_features()
    return [name for name in ("avx2", "fma", "f16c") if not features.get(name)]


def _host_shape() -> VectorShape:
    """BATON_VECTOR_SHAPE forces a shape. LLVM splits or joins vectors to fit, so any shape runs on any host."""
    if forced := os.environ.get("BATON_VECTOR_SHAPE"):
        if forced not in SHAPES:
            raise SetupError(f"BATON_VECTOR_SHAPE is {forced!r}. Use one of {', '.join(SHAPES)}, or unset it.")
        return SHAPES[forced]
    if _is_arm():
        return SHAPES["neon"]
    return SHAPES["avx512" if binding.get_host_cpu_features().get("avx512f") else "avx2"]


def _has_fast_bf16_dot() -> bool:
    """On AMD, the only maker with SSE4a, the bfloat16 dot product does twice an FMA's work in the same time."""
    if _is_arm() or SHAPE.name != "avx512":
        return False
    features = binding.get_host_cpu_features()
    return bool(features.get("avx512bf16") and features.get("sse4a"))


SHAPE = _host_shape()
FAST_BF16_DOT = _has_fast_bf16_dot()
