"""MXFP4: e2m1 codes, two to a byte with the low nibble first, and one power of two for each 32 inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from model_engine.loading.weight_reader import Content, TensorSlice, WeightReader
from model_engine.quantization.methods.base import (
    MatrixSlice,
    QuantizedMethod,
    check_columns_can_be_cut,
    cut_to,
    units,
)
from model_engine.quantization.weight import Code, QuantizedWeight
from serving_core.errors import SetupError

GROUP_SIZE = 32


@dataclass(frozen=True)
class Mxfp4(QuantizedMethod):
    """compressed-tensors: `weight_packed` [N, K/2] and `weight_scale` [N, K/32]."""

    def is_stored(self, reader: WeightReader, module: str) -> bool:
        return reader.has(f"{module}.weight_packed")

    def request_slice(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]:
        read = _in_whole_groups(wanted)
        codes_slice, scales_slice = _tensor_slices(read, f"{read.module}.weight_packed", f"{read.module}.weight_scale")
        codes = reader.request(codes_slice)
        scales = reader.request(scales_slice)
        return lambda: cut_to(wanted, read, QuantizedWeight(Code.FP4, codes(), scales(), GROUP_SIZE))

    def bytes_per_weight(self, float_dtype: torch.dtype) -> float:
        return 0.5 + 1 / GROUP_SIZE

    def __str__(self) -> str:
        return "MXFP4"


@dataclass(frozen=True)
class StackedMxfp4(Mxfp4):
    """gpt-oss's layout, which has all of a layer's E experts in each tensor.

    `experts.down_proj_blocks` is [E, N, K/32, 16] and `experts.down_proj_scales` is [E, N, K/32]. In
    `gate_up_proj`, the even rows are the gate's and the odd rows the up projection's.
    """

    experts: int
    projections: tuple[str, str, str]  # what the model's family calls an expert's gate, up and down

    def is_stored(self, reader: WeightReader, module: str) -> bool:
        return reader.has(f"{self._stack_of(module)}_blocks")

    def request_slice(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]:
        stack = self._stack_of(wanted.module)
        if reader.has(f"{stack}_bias"):
            raise SetupError(f"The checkpoint has {stack}_bias, but this model's experts have no biases.")
        _, expert, projection = wanted.module.rsplit(".", 2)
        _, up, down = self.projections
        stride = 1 if projection == down else 2
        height = stride * wanted.outputs  # of one expert
        first_row = int(expert) * height + stride * wanted.rows.start
        stored_rows = range(first_row, first_row + stride * len(wanted.rows))
        own_rows = slice(int(projection == up), None, stride)

        read = _in_whole_groups(wanted)
        in_stack = replace(read, outputs=self.experts * height, rows=stored_rows)
        codes_slice, scales_slice = _tensor_slices(in_stack, f"{stack}_blocks", f"{stack}_scales")
        groups = (self.experts, height, wanted.inputs // GROUP_SIZE)
        codes = reader.request(_stored_as(codes_slice, (*groups, GROUP_SIZE // 2)))
        scales = reader.request(_stored_as(scales_slice, groups))
        return lambda: cut_to(
            wanted, read, QuantizedWeight(Code.FP4, codes()[own_rows], scales()[own_rows], GROUP_SIZE)
        )

    def _stack_of(self, module: str) -> str:
        experts, _, projection = module.rsplit(".", 2)
        return f"{experts}.down_proj" if projection == self.projections[2] else f"{experts}.gate_up_proj"


def _in_whole_groups(wanted: MatrixSlice) -> MatrixSlice:
    if wanted.inputs % GROUP_SIZE:
        raise SetupError(f"{wanted.module} has {wanted.inputs} inputs, and MXFP4 needs a multiple of {GROUP_SIZE}.")
    check_columns_can_be_cut(wanted, "MXFP4")
    return wanted.widened(1, GROUP_SIZE)


def _tensor_slices(read: MatrixSlice, codes_name: str, scales_name: str) -> tuple[TensorSlice, TensorSlice]:
    codes_shape = (read.outputs, read.inputs // 2)
    scales_shape = (read.outputs, read.inputs // GROUP_SIZE)
    return (
        TensorSlice(codes_name, codes_shape, read.rows, units(read.columns, 2), Content.BYTES),
        TensorSlice(scales_name, scales_shape, read.rows, units(read.columns, GROUP_SIZE), Content.EXPONENTS),
    )


def _stored_as(matrix: TensorSlice, shape: tuple[int, ...]) -> TensorSlice:
    return replace(matrix, whole_shape=shape, viewed_as=matrix.whole_shape)
