"""`--quantize`: rounds a matrix to 8 bits as it is loaded, with one scale for each row."""

import torch
from torch import Tensor

from model_engine.quantization import int8
from model_engine.quantization.weight import Code, QuantizedWeight

_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max
_ROWS_AT_ONCE = 1024  # so that a large matrix is never in memory as float32


def quantize_rows(weight: Tensor, code: Code) -> QuantizedWeight:
    """`code` is INT8 or FP8. A row's largest magnitude gets the largest code."""
    codes, scales = int8.quantised(weight) if code is Code.INT8 else _as_fp8(weight)
    return QuantizedWeight(code, codes, scales[:, None], group_size=weight.shape[1])


def _as_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    codes = torch.empty_like(weight, dtype=Code.FP8.dtype)
    scales = weight.new_empty(len(weight), dtype=torch.float32)
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        floats = weight[rows].float()
        scales[rows] = (floats.abs().amax(1) / _LARGEST_FP8).clamp(min=int8.LEAST_SCALE)
        codes[rows] = (floats / scales[rows, None]).clamp(-_LARGEST_FP8, _LARGEST_FP8)
    return codes, scales
