"""Runs a linear layer, of 16-bit or quantised weights, by the candidate that is quickest for its size."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.matmul import Cublas, GpuMatrix, tiles_for
from model_engine.kernels.gpu.quantized.candidates import quantized_candidates
from model_engine.kernels.gpu.quantized.matrix import QuantizedMatrix
from model_engine.kernels.gpu.quantized.tiles import MOST_SPLIT_TILES
from model_engine.kernels.gpu.tuner import Trial, Tuner

PackedMatrix = GpuMatrix | QuantizedMatrix

# The range of the sizes that are tuned.
_FEWEST_ROWS = 16
_MOST_ROWS = 4096
_CHECKED_NUMBERS = 1 << 19  # rounding to 16 bits hides most small differences, so it takes many to show one


class Candidate(Protocol):
    """One way to run the products of one kind of matrix."""

    def matmul(self, x: Tensor, matrix: Any, out: Tensor) -> None: ...


def tuned_size(rows: int) -> int:
    """The number of rows that is tuned in place of `rows`: the next power of two, within the range."""
    if rows == 1:  # cuBLAS has other kernels for a single row
        return 1
    return min(max(1 << (rows - 1).bit_length(), _FEWEST_ROWS), _MOST_ROWS)


class Matmuls:
    """Runs each product in the way that the tuner chose when that kind and size first came."""

    def __init__(self, device: torch.device, gpu: Gpu, tuner: Tuner, *, deterministic: bool) -> None:
        self._gpu = gpu
        self._tuner = tuner
        self._deterministic = deterministic
        self._chosen: dict[tuple[str, int], Candidate] = {}
        # Products run one at a time, and each leaves these at zero. So all share them, in any CUDA graph too.
        self._finished_splits = torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def matmul(self, x: Tensor, matrix: PackedMatrix, out: Tensor | None = None) -> Tensor:
        """x Wᵀ + b, through the gate if there is one."""
        if out is None:
            out = x.new_empty(len(x), matrix.width)
        rows = tuned_size(len(x))
        key = (matrix.kind, rows)
        if key not in self._chosen:
            self._chosen[key] = self._choose(matrix, rows, x.dtype)
        self._chosen[key].matmul(x, matrix, out)
        return out

    def _candidates(self, matrix: PackedMatrix, rows: int, dtype: torch.dtype, *, exact: bool) -> Sequence[Candidate]:
        """The last is the baseline that the others are checked by."""
        if isinstance(matrix, QuantizedMatrix):
            return quantized_candidates(rows, matrix, self._gpu, self._finished_splits, deterministic=exact)
        tiles = tiles_for(rows, dtype, self._gpu)
        return tiles if exact else [Cublas(), *tiles]

    def _choose(self, matrix: PackedMatrix, rows: int, dtype: torch.dtype) -> Candidate:
        exact = self._deterministic or matrix.fixed_order
        candidates = self._candidates(matrix, rows, dtype, exact=exact)

        def prepare() -> Trial[Candidate]:
            random_matrix = matrix.with_random_weights()
            checked_rows = max(rows, min(_CHECKED_NUMBERS // matrix.width, _MOST_ROWS))
            x = torch.randn(checked_rows, matrix.inputs, dtype=dtype, device=matrix.device)

            def result(candidate: Candidate) -> Tensor:
                out = x.new_zeros(checked_rows, matrix.width)
                candidate.matmul(x, random_matrix, out)
                return out

            timed = x[:rows], random_matrix, x.new_empty(rows, matrix.width)
            return Trial(result, result(candidates[-1]), exact, lambda candidate: candidate.matmul(*timed))

        return self._tuner.choose(f"{rows} rows by {matrix.kind}", candidates, prepare)
