"""Symmetric int8 quantisation, with one scale for each row of a matrix or each token's key or value in a head."""

import torch
from torch import Tensor

LARGEST = 127
LEAST_SCALE = 1e-30  # for a row of zeros
KV_SCALE = torch.bfloat16  # it needs range but no precision, as the integers are taken from the rounded scale

_ROWS_AT_ONCE = 1024  # so that a large matrix is never in memory as float32


def quantised(x: Tensor, scale_dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The integers, and a scale for each row along the last axis. A row that is not finite gets no finite scale."""
    integers = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(x.shape[:-1], dtype=scale_dtype)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        floats = x[rows].float()
        scales[rows] = (floats.abs().amax(-1) / LARGEST).clamp(min=LEAST_SCALE)
        integers[rows] = (floats / scales[rows, ..., None]).round().clamp(-LARGEST, LARGEST)
    return integers, scales
