"""Rounds to 8 bits, with one scale for each row of a matrix, or for each token's key or value in a head."""

import torch
from torch import Tensor

from model_engine.quantization import int8
from model_engine.quantization.weight import Code, QuantizedWeight

_LARGEST = {Code.INT8: int8.LARGEST, Code.FP8: torch.finfo(torch.float8_e4m3fn).max}
_ROWS_AT_ONCE = 1024  # so that a large matrix is never in memory as float32


def quantize_rows(weight: Tensor, code: Code) -> QuantizedWeight:
    """For `--quantize`. `code` is INT8 or FP8."""
    codes, scales = quantized(weight, code=code)
    return QuantizedWeight(code, codes, scales[:, None], group_size=weight.shape[1])


def quantized(x: Tensor, scale_dtype: torch.dtype = torch.float32, code: Code = Code.INT8) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each row along the last axis. A row that is not finite gets no finite scale."""
    largest = _LARGEST[code]
    codes = torch.empty_like(x, dtype=code.dtype)
    scales = x.new_empty(x.shape[:-1], dtype=scale_dtype)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        floats = x[rows].float()
        scales[rows] = (floats.abs().amax(-1) / largest).clamp(min=int8.LEAST_SCALE)
        scaled = (floats / scales[rows, ..., None]).clamp(-largest, largest)
        codes[rows] = scaled.round() if code is Code.INT8 else scaled
    return codes, scales
