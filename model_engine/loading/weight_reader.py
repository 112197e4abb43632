"""How a model asks for its weights: it requests all that it needs, and then takes each in turn.

So a wrong shape is found before any weight is read, the total is known, and a reader can work ahead.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from model_engine.loading.progress import READING, Counter, Report


@dataclass(frozen=True)
class Part:
    """What a rank needs of one tensor: by default, all of it."""

    name: str
    whole_shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        cuts = zip(self.whole_shape, (self.rows, self.columns), strict=False)
        return tuple(size if own is None else len(own) for size, own in cuts)

    def cut_from(self, whole: Tensor) -> Tensor:
        if self.rows is not None:
            whole = whole[self.rows.start : self.rows.stop]
        if self.columns is not None:
            whole = whole[:, self.columns.start : self.columns.stop]
        return whole


class WeightReader(Protocol):
    """Reads the weights for one model."""

    def has(self, name: str) -> bool: ...

    def request(self, *parts: Part) -> Callable[[], Tensor]:
        """Call the result once, for the parts' rows as one contiguous tensor. Copy that, and let it go."""


class WholeTensors(Protocol):
    """What an `OnDemandReader` reads from."""

    def has(self, name: str) -> bool: ...

    def dtype_of(self, part: Part) -> torch.dtype: ...

    def whole(self, part: Part) -> Tensor: ...


class OnDemandReader:
    """Cuts and joins tensors as they are taken, so it holds nothing in between."""

    def __init__(self, source: WholeTensors, report: Report) -> None:
        self._source = source
        self._counter = Counter(READING, report)

    def has(self, name: str) -> bool:
        return self._source.has(name)

    def request(self, *parts: Part) -> Callable[[], Tensor]:
        size_bytes = sum(math.prod(part.shape) * self._source.dtype_of(part).itemsize for part in parts)
        self._counter.total_bytes += size_bytes
        return functools.partial(self._take, parts, size_bytes)

    def _take(self, parts: Sequence[Part], size_bytes: int) -> Tensor:
        pieces = [part.cut_from(self._source.whole(part)) for part in parts]
        tensor = torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()
        self._counter.add(size_bytes)
        return tensor
