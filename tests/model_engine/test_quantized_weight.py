"""`QuantizedWeight.dequantize`, which all kernels are tested against, is checked here number by number."""

import itertools

import pytest
import torch

from model_engine.quantization.rounding import quantize_rows
from model_engine.quantization.weight import Code
from tests.support.quantized import KINDS, random_weight


def value_at(weight, row, column):
    group = (row // weight.scale_rows, column // weight.group_size)
    scale = weight.scales[group].item()
    if weight.code.per_byte == 1:
        return weight.codes[row, column].item() * scale
    nibble = weight.codes[row, column // 2].item() >> 4 * (column % 2) & 15
    if weight.code is Code.INT4:
        return (nibble - (8 if weight.zeros is None else weight.zeros[group].item())) * scale
    sign, exponent, half = (-1) ** (nibble >> 3), nibble >> 1 & 3, (nibble & 1) / 2
    return sign * ((1 + half) * 2 ** (exponent - 1) if exponent else half) * 2.0 ** (scale - 127)


@pytest.mark.parametrize("kind", KINDS)
def test_each_value_is_its_code_times_its_scale(kind):
    weight = random_weight(130, 144, **KINDS[kind])
    rows = [129, 0, 24]
    expected = torch.zeros(len(rows), 144)
    for (index, row), column in itertools.product(enumerate(rows), range(weight.columns)):
        source = column if weight.input_order is None else weight.input_order[column]
        expected[index, source] += value_at(weight, row, column)
    assert torch.equal(weight.dequantize()[rows], expected)
    assert torch.equal(weight.dequantize(torch.tensor(rows, dtype=torch.int32)), expected)


def test_rounding_to_fp8_keeps_four_bits_of_rows_of_any_magnitude():
    weight = torch.randn(1030, 40) * torch.logspace(-12, 6, 1030)[:, None]
    weight[3] = 0
    error = (quantize_rows(weight, Code.FP8).dequantize() - weight).abs()
    assert (error <= weight.abs() / 16 + weight.abs().amax(1, keepdim=True) / 448 / 1024).all()
