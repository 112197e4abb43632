"""The constants of symmetric int8, which the kernels share with rounding.py."""

import torch

LARGEST = 127
LEAST_SCALE = 1e-30  # for a row of zeros
KV_SCALE = torch.bfloat16  # it needs range but no precision, as the integers are taken from the rounded scale
