"""Random `QuantizedWeight`s, of every kind that a back end can be given."""

import torch

from model_engine.quantization.rounding import quantize_rows
from model_engine.quantization.weight import EXPONENT_BIAS, SYMMETRIC_ZERO, Code, QuantizedWeight, pack_nibbles

# Arguments of `random_weight`.
KINDS = {
    "int8": {"code": Code.INT8},
    "fp8": {"code": Code.FP8},
    "fp8 blocks": {"code": Code.FP8, "group_size": 128, "scale_rows": 128},
    "fp8 cut blocks": {"code": Code.FP8, "group_size": 32, "scale_rows": 24, "scale_dtype": torch.bfloat16},
    "int4": {"code": Code.INT4, "group_size": 128, "scale_dtype": torch.bfloat16},
    "int4 rows": {"code": Code.INT4, "scale_dtype": torch.float16},
    "int4 zeros": {"code": Code.INT4, "group_size": 32, "scale_dtype": torch.float16, "zeros": True},
    "int4 act-order": {"code": Code.INT4, "group_size": 16, "zeros": True, "act_order": True, "padding": 32},
    "mxfp4": {"code": Code.FP4, "group_size": 32},
}
_CODE_STD = {Code.INT8: 74, Code.FP8: 100, Code.INT4: 5, Code.FP4: 3}


def random_weight(
    outputs,
    inputs,
    code,
    group_size=None,
    scale_rows=1,
    scale_dtype=torch.float32,
    zeros=False,
    act_order=False,
    padding=0,
):
    """Its product with unit noise is about as large. Four-bit codes need an even number of inputs."""
    columns = inputs + padding
    group_size = group_size or columns
    groups = (-(-outputs // scale_rows), -(-columns // group_size))
    scales = (0.5 + torch.rand(groups)) / _CODE_STD[code] / inputs**0.5
    if code is Code.FP4:
        scales, scale_dtype = scales.log2().round() + EXPONENT_BIAS, torch.uint8
    scales = scales.to(scale_dtype)
    if code.per_byte == 1:
        codes = torch.randint(256, (outputs, columns), dtype=torch.uint8)
        codes[codes == 0x80] = 0  # int8 has no -128
        if code is Code.FP8:
            codes[codes & 0x7F == 0x7F] = 0  # NaN
        return QuantizedWeight(code, codes.view(code.dtype), scales, group_size, scale_rows)

    nibbles = torch.randint(16, (outputs, columns), dtype=torch.uint8)
    zero_points = torch.randint(16, groups, dtype=torch.uint8) if zeros else None
    input_order = None
    if act_order:
        places = torch.randperm(columns)
        is_padding = places >= inputs
        input_order = places.masked_fill(is_padding, 0).int()
        padding_groups = is_padding.nonzero().flatten() // group_size
        nibbles[:, is_padding] = zero_points[:, padding_groups] if zeros else SYMMETRIC_ZERO
    return QuantizedWeight(code, pack_nibbles(nibbles), scales, group_size, 1, zero_points, input_order)


def as_int8(weight, wanted=True):
    return quantize_rows(weight, Code.INT8) if wanted else weight
