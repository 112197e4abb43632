"""Numbers as 8-bit integers, each run of them with a scale: a matrix's row, or one token's key or value in one head."""

import torch
from torch import Tensor

LARGEST = 127
LEAST_SCALE = 1e-30  # for a run of zeros
KV_SCALE = torch.bfloat16  # it needs range but no precision, as the integers are taken from the rounded scale

_ROWS_AT_ONCE = 1024  # so that a large matrix is never in memory as float32


def quantised(x: Tensor, scale_dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """The integers, and a scale for each run along the last axis. A run that is not finite gets no finite scale."""
    integers, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=scale_dtype)
    for start in range(0, len(x), _ROWS_AT_ONCE):
        part = x[(rows := slice(start, start + _ROWS_AT_ONCE))].float()
        scales[rows] = (part.abs().amax(-1) / LARGEST).clamp(min=LEAST_SCALE)
        integers[rows] = (part / scales[rows, ..., None]).round().clamp(-LARGEST, LARGEST)
    return integers, scales
