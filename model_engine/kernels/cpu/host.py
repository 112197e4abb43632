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
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def missing_features() -> list[str]:
    """What the kernels need and this CPU lacks."""
    if IS_ARM:
        return []
    features = binding.get_host_cpu_features()
    return [name for name in ("avx2", "fma", "f16c") if not features.get(name)]


def _host_shape() -> VectorShape:
    """BATON_VECTOR_SHAPE forces a shape. LLVM splits or joins vectors to fit, so any shape runs on any host."""
    if forced := os.environ.get("BATON_VECTOR_SHAPE"):
        if forced not in SHAPES:
            raise SetupError(f"BATON_VECTOR_SHAPE is {forced!r}. Use one of {', '.join(SHAPES)}, or unset it.")
        return SHAPES[forced]
    if IS_ARM:
        return SHAPES["neon"]
    return SHAPES["avx512" if binding.get_host_cpu_features().get("avx512f") else "avx2"]


def _is_amd() -> bool:
    """No other maker has SSE4a."""
    return not IS_ARM and bool(binding.get_host_cpu_features().get("sse4a"))


def _has_fast_bf16_dot() -> bool:
    """On AMD, the bfloat16 dot product does twice an FMA's work in the same time."""
    return _is_amd() and SHAPE.name == "avx512" and bool(binding.get_host_cpu_features().get("avx512bf16"))


def _integer_bytes() -> int:
    """The widest register, up to the shape's own, in which the host can multiply int16s and shuffle bytes."""
    if IS_ARM:
        return 16
    return min(4 * SHAPE.lanes, 64 if binding.get_host_cpu_features().get("avx512bw") else 32)


SHAPE = _host_shape()
INTEGER_BYTES = _integer_bytes()
HAS_VNNI = INTEGER_BYTES == 64 and bool(binding.get_host_cpu_features().get("avx512vnni"))
FAST_BF16_DOT = _has_fast_bf16_dot()
# Whether several tiles share one widening of their weights, keys or values to float32. That pays where widening
# takes turns from the multiply-adds. AMD has other units for it, and so in part has Intel for AVX2.
WIDENS_ONCE = SHAPE.name == "neon" or (SHAPE.name == "avx512" and not _is_amd())
