"""fp8, as DeepSeek, Qwen, transformers, AutoFP8 and compressed-tensors store it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from model_engine.loading.weight_reader import Content, TensorSlice, WeightReader
from model_engine.quantization.methods.base import (
    MatrixSlice,
    QuantizedMethod,
    check_columns_can_be_cut,
    count_units,
    cut_to,
    units,
)
from model_engine.quantization.weight import Code, QuantizedWeight, powers_of_two


@dataclass(frozen=True)
class Fp8(QuantizedMethod):
    """`weight` [N, K] in e4m3, times a scale. Despite its name, `weight_scale_inv` multiplies too."""

    scale_name: str
    block: tuple[int, int] | None = None  # rows and columns. None: one scale for each row, or one for all.

    def is_stored(self, reader: WeightReader, module: str) -> bool:
        return reader.has(f"{module}.{self.scale_name}")

    def request_slice(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]:
        if self.block is None:
            return self._request_rows(reader, wanted)
        check_columns_can_be_cut(wanted, "fp8 in blocks")
        height, width = self.block
        read = wanted.widened(height, width)
        blocks = (count_units(wanted.outputs, height), count_units(wanted.inputs, width))
        name = f"{wanted.module}.{self.scale_name}"
        codes = _request_codes(reader, read)
        scales = reader.request(
            TensorSlice(name, blocks, units(read.rows, height), units(read.columns, width), Content.BLOCK_SCALES)
        )
        return lambda: cut_to(wanted, read, QuantizedWeight(Code.FP8, codes(), _as_floats(scales()), width, height))

    def _request_rows(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]:
        name = f"{wanted.module}.{self.scale_name}"
        shape: tuple[int, ...] = (wanted.outputs, 1)
        if reader.has(name) and reader.shape_of(name) in ((), (1,), (1, 1), (wanted.outputs,)):
            shape = reader.shape_of(name)
        count = torch.Size(shape).numel()
        rows = wanted.rows if count > 1 else None
        codes = _request_codes(reader, wanted)
        scales = reader.request(TensorSlice(name, shape, rows, content=Content.SCALES, viewed_as=(count, 1)))

        def take() -> QuantizedWeight:
            row_scales = scales().expand(len(wanted.rows), 1).contiguous()
            return QuantizedWeight(Code.FP8, codes(), row_scales, len(wanted.columns))

        return take

    def bytes_per_weight(self, float_dtype: torch.dtype) -> float:
        return 1 if self.block is None else 1 + 4 / (self.block[0] * self.block[1])

    def __str__(self) -> str:
        return "fp8" if self.block is None else f"fp8 in blocks of {self.block[0]} by {self.block[1]}"


def _request_codes(reader: WeightReader, read: MatrixSlice) -> Callable[[], Tensor]:
    shape = (read.outputs, read.inputs)
    return reader.request(TensorSlice(f"{read.module}.weight", shape, read.rows, read.columns, Content.FP8))


def _as_floats(scales: Tensor) -> Tensor:
    """With `scale_fmt: ue8m0`, a scale may be stored as its exponent alone."""
    return powers_of_two(scales.view(torch.uint8)) if scales.itemsize == 1 else scales
