"""What a linear method is, the one for unquantized matrices, and what the quantized ones share."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from model_engine.loading.weight_reader import TensorSlice, WeightReader
from model_engine.quantization.reshaping import cut_columns, cut_rows, fuse
from model_engine.quantization.rounding import quantize_rows
from model_engine.quantization.weight import GROUP_MULTIPLE, Code, QuantizedWeight, Weight
from serving_core.errors import SetupError

# Tensors that some libraries store beside a matrix, and that change its product.
_MODIFIERS = ("g_idx", "weight_g_idx", "weight_chan_scale", "weight_global_scale", "weight_scale_2", "pre_quant_scale")


@dataclass(frozen=True)
class MatrixSlice:
    """What a rank needs of one linear layer, whose whole matrix is [outputs, inputs]."""

    module: str
    outputs: int
    inputs: int
    rows: range
    columns: range

    @classmethod
    def whole(cls, module: str, outputs: int, inputs: int) -> "MatrixSlice":
        return cls(module, outputs, inputs, range(outputs), range(inputs))

    def widened(self, row_multiple: int, column_multiple: int) -> "MatrixSlice":
        """The least slice around this one that cuts the matrix only at these multiples."""
        rows = units(self.rows, row_multiple)
        columns = units(self.columns, column_multiple)
        return replace(
            self,
            rows=range(self.outputs)[rows.start * row_multiple : rows.stop * row_multiple],
            columns=range(self.inputs)[columns.start * column_multiple : columns.stop * column_multiple],
        )


def units(indices: range, size: int) -> range:
    """Which groups, blocks or words of this size hold the `indices`."""
    return range(indices.start // size, count_units(indices.stop, size))


def count_units(length: int, size: int) -> int:
    return -(-length // size)


def within(indices: range, outer: range) -> range:
    return range(indices.start - outer.start, indices.stop - outer.start)


class LinearMethod(Protocol):
    """Loads the matrices of one stored format. Two methods are equal if their matrices can be fused or stacked."""

    def request(self, reader: WeightReader, *slices: MatrixSlice) -> Callable[[], Weight]:
        """As `WeightReader.request`: the function gives the slices' rows as one matrix."""

    def bytes_per_weight(self, float_dtype: torch.dtype) -> float:
        """In memory, roughly, where a matrix that is not quantized is held as `float_dtype`."""


@dataclass(frozen=True)
class Unquantized:
    """`weight` [N, K] in 16 or 32 bits. With `--quantize`, it is rounded to that code as it is taken."""

    rounding: Code | None = None

    def request(self, reader: WeightReader, *slices: MatrixSlice) -> Callable[[], Weight]:
        tensors = [TensorSlice(f"{s.module}.weight", (s.outputs, s.inputs), s.rows, s.columns) for s in slices]
        take = reader.request(*tensors)
        rounding = self.rounding
        return take if rounding is None else lambda: quantize_rows(take(), rounding)

    def bytes_per_weight(self, float_dtype: torch.dtype) -> float:
        return float_dtype.itemsize if self.rounding is None else 1

    def __str__(self) -> str:
        return "not quantized"


class QuantizedMethod(abc.ABC):
    """A method for matrices that the checkpoint stores quantized."""

    group_indices_name: ClassVar[str | None] = None  # of the tensor with each input's group, if the method reads one

    @abc.abstractmethod
    def is_stored(self, reader: WeightReader, module: str) -> bool:
        """Whether the checkpoint has this module in this format."""

    @abc.abstractmethod
    def request_slice(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]: ...

    @abc.abstractmethod
    def bytes_per_weight(self, float_dtype: torch.dtype) -> float: ...

    def request(self, reader: WeightReader, *slices: MatrixSlice) -> Callable[[], Weight]:
        for wanted in slices:
            self._check_has_no_modifier(reader, wanted.module)
        takes = [self.request_slice(reader, wanted) for wanted in slices]

        def take_fused() -> QuantizedWeight:
            weights = [take() for take in takes]
            for wanted, weight in zip(slices[1:], weights[1:], strict=True):
                if not _same_order(weight.input_order, weights[0].input_order):
                    raise SetupError(
                        f"{slices[0].module} and {wanted.module} have different act-orders (g_idx), "
                        "but Baton runs them as one matrix."
                    )
            return fuse(weights)

        return take_fused

    def _check_has_no_modifier(self, reader: WeightReader, module: str) -> None:
        for name in _MODIFIERS:
            if name != self.group_indices_name and reader.has(f"{module}.{name}"):
                raise SetupError(f"The checkpoint has {module}.{name}, which Baton cannot apply to {self}.")


def _same_order(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def cut_to(wanted: MatrixSlice, read: MatrixSlice, weight: QuantizedWeight) -> QuantizedWeight:
    """`weight` holds the slice `read`, which lies around `wanted`."""
    weight = cut_rows(weight, within(wanted.rows, read.rows))
    return cut_columns(weight, within(wanted.columns, read.columns))


def check_columns_can_be_cut(wanted: MatrixSlice, format_name: str) -> None:
    for cut in (wanted.columns.start, wanted.columns.stop):
        if cut % GROUP_MULTIPLE and cut != wanted.inputs:
            raise SetupError(
                f"Tensor parallelism would cut {wanted.module} at input {cut} of {wanted.inputs}, and {format_name} "
                f"can be cut only at a multiple of {GROUP_MULTIPLE}. Use another --tp."
            )
