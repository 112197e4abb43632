"""KV in 8-bit floats (e4m3). A key or value is its stored number times a scale.

Each layer has one scale for each head's keys, and one for its values. They never change, so they belong to the model
and not to a block: a block is exactly half its 16-bit size, and means the same on every worker.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_NORMAL = torch.finfo(FP8).smallest_normal


def encode(x: Tensor, scales: Tensor) -> Tensor:
    """The bits of x / scales, as uint8, rounded to nearest even.

    A number that is too large saturates. Infinity becomes NaN, so that an overflow in the model fails its request.
    """
    scaled = (x / scales).clamp(-LARGEST, LARGEST)
    return scaled.where(x.isfinite(), torch.nan).to(FP8).view(torch.uint8)


def decode(bits: Tensor, scales: Tensor) -> Tensor:
    return bits.view(FP8).float() * scales
