"""4-bit integers, as compressed-tensors, GPTQ and AWQ store them. Each packs eight to an int32 word, in its own way.

N is the number of outputs, K of inputs, and G of groups in a row. A word's first nibble is its lowest.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from model_engine.loading.weight_reader import Content, TensorSlice, WeightReader
from model_engine.quantization.methods.base import MatrixSlice, QuantizedMethod, count_units, cut_to, units, within
from model_engine.quantization.reshaping import CODES_AT_ONCE, cut_rows, sort_by_group
from model_engine.quantization.weight import SYMMETRIC_ZERO, Code, QuantizedWeight, unpack_nibbles
from serving_core.errors import SetupError

_PER_WORD = 8
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111

_Take = Callable[[], Tensor]


@dataclass(frozen=True)
class _Axis:
    """One axis of a stored tensor: its size, and the part that is read."""

    size: int
    read: range

    def in_units(self, size: int) -> "_Axis":
        return _Axis(count_units(self.size, size), units(self.read, size))

    @property
    def words(self) -> "_Axis":
        return self.in_units(_PER_WORD)


@dataclass(frozen=True)
class _Tensors:
    """Requests a part of one module's tensors."""

    reader: WeightReader
    module: str
    outputs: _Axis
    inputs: _Axis
    groups: _Axis

    def request(self, name: str, rows: _Axis, columns: _Axis, content: Content = Content.WORDS) -> _Take:
        shape = (rows.size, columns.size)
        return self.reader.request(TensorSlice(f"{self.module}.{name}", shape, rows.read, columns.read, content))

    def has(self, name: str) -> bool:
        return self.reader.has(f"{self.module}.{name}")


@dataclass(frozen=True)
class _Int4(QuantizedMethod):
    """What the three share. A subclass gives the codes, the scales and the zeros as `QuantizedWeight` has them."""

    group_size: int | None  # None: one group a row
    symmetric: bool
    act_order: bool = False

    codes_name: ClassVar[str]
    group_indices_name: ClassVar[str] = "g_idx"

    @abc.abstractmethod
    def _codes(self, tensors: _Tensors) -> _Take: ...

    @abc.abstractmethod
    def _scales(self, tensors: _Tensors) -> _Take: ...

    @abc.abstractmethod
    def _zeros(self, tensors: _Tensors) -> _Take | None:
        """None if the model is symmetric and stores none."""

    def is_stored(self, reader: WeightReader, module: str) -> bool:
        return reader.has(f"{module}.{self.codes_name}")

    def request_slice(self, reader: WeightReader, wanted: MatrixSlice) -> Callable[[], QuantizedWeight]:
        group_size = self.group_size or wanted.inputs
        read = wanted.widened(_PER_WORD, self.group_size or _PER_WORD)
        if self.act_order:  # any column may be in any group
            read = replace(read, columns=range(wanted.inputs))
        inputs = _Axis(read.inputs, read.columns)
        tensors = _Tensors(reader, read.module, _Axis(read.outputs, read.rows), inputs, inputs.in_units(group_size))
        take_codes = self._codes(tensors)
        take_scales = self._scales(tensors)
        take_zeros = self._zeros(tensors)
        take_groups = self._request_group_indices(tensors, group_size)

        def take() -> QuantizedWeight:
            # The last word may end in rows that the matrix does not have.
            codes = take_codes()[: len(read.rows)]
            zeros = self._needed_zeros(take_zeros()[: len(read.rows)], read.module) if take_zeros else None
            weight = QuantizedWeight(Code.INT4, codes, take_scales(), self.group_size or 2 * codes.shape[1], 1, zeros)
            groups = take_groups() if take_groups else None
            if not self.act_order:
                return cut_to(wanted, read, weight)
            assert groups is not None
            return sort_by_group(cut_rows(weight, within(wanted.rows, read.rows)), wanted.columns, groups)

        return take

    def _needed_zeros(self, zeros: Tensor, module: str) -> Tensor | None:
        if not self.symmetric:
            return zeros
        if (zeros != SYMMETRIC_ZERO).any():
            raise SetupError(f"The config says that {module} is symmetric, but its zero points are not all 8.")
        return None

    def _request_group_indices(self, tensors: _Tensors, group_size: int) -> _Take | None:
        """Each input's group. Without act-order they are read only to check that the config tells the truth."""
        if not self.act_order and not tensors.has(self.group_indices_name):
            return None
        name = f"{tensors.module}.{self.group_indices_name}"
        request = tensors.reader.request(TensorSlice(name, (tensors.inputs.size,), content=Content.GROUP_INDICES))

        def take() -> Tensor:
            groups = request().long()
            in_order = torch.arange(len(groups), device=groups.device) // group_size
            if torch.equal(groups, in_order) or (groups == -1).all():  # the latter is compressed-tensors' "not set"
                return in_order
            if not torch.equal(groups.sort().values, in_order):
                raise SetupError(f"The tensor {name} does not put the inputs into groups of {group_size}.")
            if not self.act_order:
                raise SetupError(f"The tensor {name} reorders the inputs, but the config has no act-order.")
            return groups

        return take

    def bytes_per_weight(self, float_dtype: torch.dtype) -> float:
        group_bytes = 2 if self.symmetric else 3
        return 0.5 + (group_bytes / self.group_size if self.group_size else 0)

    def __str__(self) -> str:
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        groups = f"in groups of {self.group_size}" if self.group_size else "by row"
        return f"{symmetry} int4 {groups}{' with act-order' * self.act_order}"


@dataclass(frozen=True)
class PackedInt4(_Int4):
    """compressed-tensors: `weight_packed` [N, K/8], `weight_scale` [N, G] and `weight_zero_point` [N/8, G]."""

    codes_name = "weight_packed"
    group_indices_name = "weight_g_idx"

    def _codes(self, tensors: _Tensors) -> _Take:
        take = tensors.request("weight_packed", tensors.outputs, tensors.inputs.words)
        return lambda: _as_bytes(take())

    def _scales(self, tensors: _Tensors) -> _Take:
        return tensors.request("weight_scale", tensors.outputs, tensors.groups, Content.SCALES)

    def _zeros(self, tensors: _Tensors) -> _Take | None:
        # Early releases stored a symmetric model's zero points too, unpacked.
        name = f"{tensors.module}.weight_zero_point"
        packed_shape = (tensors.outputs.words.size, tensors.groups.size)
        if self.symmetric and not (tensors.reader.has(name) and tensors.reader.shape_of(name) == packed_shape):
            return None
        take = tensors.request("weight_zero_point", tensors.outputs.words, tensors.groups)
        return lambda: unpack_nibbles(_as_bytes(take().T)).T


@dataclass(frozen=True)
class Gptq(_Int4):
    """`qweight` [K/8, N], `scales` [G, N] and `qzeros` [G, N/8]. Version 1 stores each zero point less one."""

    version: int = 1

    codes_name = "qweight"

    def _codes(self, tensors: _Tensors) -> _Take:
        take = tensors.request("qweight", tensors.inputs.words, tensors.outputs)
        return lambda: _as_bytes(take().T)

    def _scales(self, tensors: _Tensors) -> _Take:
        take = tensors.request("scales", tensors.groups, tensors.outputs, Content.SCALES)
        return lambda: take().T

    def _zeros(self, tensors: _Tensors) -> _Take | None:
        if self.symmetric and not tensors.has("qzeros"):
            return None
        take = tensors.request("qzeros", tensors.groups, tensors.outputs.words)
        # GPTQModel subtracts from the whole word, so a zero point of 0 has borrowed from its neighbour.
        offset = _ONE_IN_EACH_NIBBLE if self.version == 1 else 0
        return lambda: unpack_nibbles(_as_bytes(take() + offset)).T


@dataclass(frozen=True)
class Awq(_Int4):
    """`qweight` [K, N/8], `scales` [G, N] and `qzeros` [G, N/8], with a word's outputs interleaved."""

    codes_name = "qweight"

    def _codes(self, tensors: _Tensors) -> _Take:
        take = tensors.request("qweight", tensors.inputs, tensors.outputs.words)
        return lambda: _awq_codes(take())

    def _scales(self, tensors: _Tensors) -> _Take:
        take = tensors.request("scales", tensors.groups, tensors.outputs, Content.SCALES)
        return lambda: take().T

    def _zeros(self, tensors: _Tensors) -> _Take | None:
        take = tensors.request("qzeros", tensors.groups, tensors.outputs.words)
        return lambda: _awq_nibbles(take()).T


def _as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, n] to uint8 [rows, 4 * n]"""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)


def _awq_nibbles(words: Tensor) -> Tensor:
    """[rows, N/8] to [rows, N]"""
    by_word = unpack_nibbles(_as_bytes(words)).unflatten(1, (-1, _PER_WORD))
    return by_word[..., _AWQ_NIBBLE_OF_OUTPUT].flatten(1)


def _awq_codes(words: Tensor) -> Tensor:
    """[K, N/8] to [N, K/2]"""
    codes = words.new_empty(words.shape[1], _PER_WORD, len(words) // 2, dtype=torch.uint8)
    bytes_at_once = max(1, CODES_AT_ONCE // (2 * _PER_WORD * words.shape[1]))
    for target, inputs in zip(codes.split(bytes_at_once, dim=2), words.split(2 * bytes_at_once), strict=True):
        by_word = _as_bytes(inputs).unflatten(1, (-1, 4))
        first, second = by_word[0::2], by_word[1::2]  # of each pair of inputs
        pairs = (first & 0xF | second << 4, first >> 4 | second & 0xF0)  # of a byte's low nibble, and of its high one
        for output, nibble in enumerate(_AWQ_NIBBLE_OF_OUTPUT):
            target[:, output] = pairs[nibble % 2][:, :, nibble // 2].T
    return codes.flatten(0, 1)
