"""Converts between floats and the bits of e4m3, which a KV cache keeps as uint8. NaN stays NaN both ways.

Before sm_89, Triton has no such type. Its exponent's bias is 7, so in a float16's place its bits are worth 1 / 256.
"""

import triton
import triton.language as tl

from model_engine.kernels.gpu.launch import INTERPRETED
from model_engine.kv_cache import fp8

_LARGEST = tl.constexpr(fp8.LARGEST)
_LEAST_NORMAL = tl.constexpr(fp8.LEAST_NORMAL)
_OVER_FLOAT16 = tl.constexpr(256.0)
_NAN = tl.constexpr(0x7F)


@triton.constexpr_function
def _gpu_converts() -> bool:
    return not INTERPRETED and bool(tl.target_info.cuda_capability_geq(8, 9))


@triton.jit
def widen_e4m3(codes: tl.tensor) -> tl.tensor:
    """To float16, which holds each exactly."""
    if _gpu_converts():
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The sign fills bits 15 and 14. Bit 14 is then cleared, or set by the carry out of a NaN, which is all ones.
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7
        bits ^= (bits + 0x80) & 0x4000
        halves = bits.to(tl.float16, bitcast=True) * _OVER_FLOAT16
    return halves


@triton.jit
def narrow_to_e4m3(x: tl.tensor) -> tl.tensor:
    """From float32, rounded to nearest even. It saturates."""
    magnitude = tl.minimum(tl.abs(x), _LARGEST)
    # A float32 has 20 more bits of mantissa. So beside a number 2^20 times as large, just those of e4m3 are left.
    exponent = tl.maximum(magnitude, _LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000
    rounder = (exponent + (20 << 23)).to(tl.float32, bitcast=True)
    rounded = (magnitude + rounder) - rounder
    codes = (rounded * (1 / _OVER_FLOAT16)).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return tl.where(x == x, codes | sign, _NAN).to(tl.uint8)
