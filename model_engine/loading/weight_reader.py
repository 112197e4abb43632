"""How a model asks for its weights: it requests all that it needs, and then takes each in turn.

So a wrong shape is found before any weight is read, the total is known, and a reader can work ahead.
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from model_engine.loading.progress import READING, Counter, Report

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Content(enum.Enum):
    """What a tensor holds. That decides which types it may be stored in, and what `--load-format dummy` makes up."""

    FLOATS = enum.auto()
    SCALES = enum.auto()
    BLOCK_SCALES = enum.auto()  # floats, or the exponents of powers of two
    EXPONENTS = enum.auto()
    FP8 = enum.auto()
    BYTES = enum.auto()  # of two nibbles
    WORDS = enum.auto()  # of eight nibbles
    GROUP_INDICES = enum.auto()

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return _DTYPES[self]


_DTYPES = {
    Content.FLOATS: _FLOATS,
    Content.SCALES: _FLOATS,
    Content.BLOCK_SCALES: (*_FLOATS, torch.float8_e8m0fnu, torch.uint8),
    Content.EXPONENTS: (torch.uint8,),
    Content.FP8: (torch.float8_e4m3fn,),
    Content.BYTES: (torch.uint8,),
    Content.WORDS: (torch.int32,),
    Content.GROUP_INDICES: (torch.int32, torch.int64),
}


@dataclass(frozen=True)
class TensorSlice:
    """What a rank needs of one tensor: by default, all of it."""

    name: str
    whole_shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    content: Content = Content.FLOATS
    viewed_as: tuple[int, ...] | None = None  # the matrix that `rows` and `columns` index, if it is not stored as one

    @property
    def viewed_shape(self) -> tuple[int, ...]:
        return self.viewed_as or self.whole_shape

    @property
    def shape(self) -> tuple[int, ...]:
        axes = zip(self.viewed_shape, (self.rows, self.columns), strict=False)
        return tuple(size if own is None else len(own) for size, own in axes)

    def cut_from(self, whole: Tensor) -> Tensor:
        if self.rows is not None:
            whole = whole[self.rows.start : self.rows.stop]
        if self.columns is not None:
            whole = whole[:, self.columns.start : self.columns.stop]
        return whole


class WeightReader(Protocol):
    """Reads the weights for one model."""

    def has(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that it has."""

    def request(self, *slices: TensorSlice) -> Callable[[], Tensor]:
        """Returns a function that gives the slices' rows as one contiguous tensor.

        Call it once, copy the tensor, and drop it.
        """


class WholeTensors(Protocol):
    """What an `OnDemandReader` reads from."""

    def has(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that it has."""

    def dtype_of(self, wanted: TensorSlice) -> torch.dtype: ...

    def whole(self, wanted: TensorSlice) -> Tensor: ...


class OnDemandReader:
    """Cuts and joins tensors as they are taken, so it holds nothing in between."""

    def __init__(self, source: WholeTensors, report: Report) -> None:
        self._source = source
        self._counter = Counter(READING, report)

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._source.shape_of(name)

    def request(self, *slices: TensorSlice) -> Callable[[], Tensor]:
        size_bytes = sum(math.prod(each.shape) * self._source.dtype_of(each).itemsize for each in slices)
        self._counter.total_bytes += size_bytes
        return functools.partial(self._take, slices, size_bytes)

    def _take(self, slices: Sequence[TensorSlice], size_bytes: int) -> Tensor:
        tensors = [each.cut_from(self._source.whole(each)) for each in slices]
        tensor = torch.cat(tensors) if len(tensors) > 1 else tensors[0].contiguous()
        self._counter.add(size_bytes)
        return tensor
