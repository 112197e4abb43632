"""Matrix products: by cuBLAS, or by a Triton kernel that also applies int8 scales, the bias and the gate.

The kernel never splits K. One program sums an output's terms in order, so a row's bits do not depend on the batch.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from model_engine.kernels.gpu import rows as row_kernels
from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.launch import launch
from model_engine.kernels.gpu.rows import gated_activation
from model_engine.kernels.gpu.tuner import Trial, Tuner

# The range of the sizes that are tuned.
_FEWEST_ROWS = 16
_MOST_ROWS = 4096
_MOST_INT8_ROWS = 256  # up to here, reading int8 weights is likely to beat widening them for cuBLAS
_CHECKED_NUMBERS = 1 << 19  # rounding to 16 bits hides most small differences, so it takes many to show one
_RANDOM_STD = 0.02
# So many tiles of rows go through the columns together, so that their inputs stay in L2.
_GROUP_ROW_TILES = tl.constexpr(8)


@dataclass(frozen=True)
class GpuMatrix:
    """A linear layer, or a stack of one for each expert."""

    weight: Tensor
    bias: Tensor | None
    gated: bool
    gelu: bool
    scales: Tensor | None = None  # of an int8 weight's rows
    # Its sums have the deterministic order in any mode. This is for a router: ranks tune for
    # themselves, and must still send a row to the same experts.
    fixed_order: bool = False

    @property
    def width(self) -> int:
        """The width of its result."""
        return self.weight.shape[-2] // (1 + self.gated)

    @functools.cached_property
    def kind(self) -> str:
        """Names all that its speed depends on."""
        sizes = "x".join(map(str, self.weight.shape))
        dtype = str(self.weight.dtype).removeprefix("torch.")
        return f"{sizes} {dtype}{' gated' * self.gated}{' fixed' * self.fixed_order}"

    def with_random_weights(self) -> "GpuMatrix":
        """For a trial. A real matrix may be all zeros, which would check nothing."""
        if self.scales is None:
            return replace(self, weight=torch.empty_like(self.weight).normal_(std=_RANDOM_STD))
        integers = torch.empty_like(self.weight).random_(-127, 128)
        return replace(self, weight=integers, scales=torch.full_like(self.scales, _RANDOM_STD / 64))


@dataclass(frozen=True)
class MatmulTile:
    """The part of a product that one program computes."""

    rows: int
    columns: int  # of the weights: a gated product has half as many outputs
    step: int  # along K
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.step}, {self.warps} warps, {self.stages} stages"

    def matmul(self, x: Tensor, matrix: GpuMatrix, out: Tensor) -> None:
        launch(
            _matmul,
            (triton.cdiv(len(x), self.rows) * self.column_tiles(matrix),),
            *(x, matrix.weight, matrix.scales, matrix.bias, out, len(x), matrix.width, x.shape[1]),
            **self.constants(matrix),
        )

    def column_tiles(self, matrix: GpuMatrix) -> int:
        return -(-matrix.weight.shape[-2] // self.columns)

    def constants(self, matrix: GpuMatrix) -> dict[str, int]:
        return {
            "GATED": matrix.gated,
            "GELU": matrix.gelu,
            "ROWS": self.rows,
            "COLUMNS": self.columns // (1 + matrix.gated),
            "STEP": self.step,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "enable_fp_fusion": False,  # the compiler might fuse a multiply and an add in one tile and not in another
        }


@dataclass(frozen=True)
class Cublas:
    """The candidate that goes through torch. cuBLAS chooses its own tiles, and may split K."""

    def __str__(self) -> str:
        return "cuBLAS"

    def matmul(self, x: Tensor, matrix: GpuMatrix, out: Tensor) -> None:
        weight = matrix.weight
        if matrix.scales is not None:
            weight = torch.mul(weight, matrix.scales[:, None], out=x.new_empty(weight.shape))
        sums = x.new_empty(len(x), len(weight)) if matrix.gated else out
        if matrix.bias is None:
            torch.mm(x, weight.T, out=sums)
        else:
            torch.addmm(matrix.bias, x, weight.T, out=sums)
        if matrix.gated:
            row_kernels.gate_and_multiply(sums, out, matrix.gelu)


_BASELINE = MatmulTile(32, 64, 32, 4, 2)  # it fits any card and type

# By the most rows that they are for. Few rows are bound by reading the weights, which takes a program on every
# processor, each with many bytes in flight. Many rows are bound by arithmetic, which takes large tiles.
_TILES = {
    16: [MatmulTile(16, 32, 256, 4, 5), MatmulTile(16, 64, 256, 4, 4), MatmulTile(16, 64, 128, 4, 5)],
    32: [MatmulTile(32, 32, 256, 4, 4), MatmulTile(32, 64, 128, 4, 5), MatmulTile(64, 64, 128, 4, 5)],
    64: [MatmulTile(64, 32, 256, 4, 4), MatmulTile(64, 64, 128, 4, 5), MatmulTile(64, 128, 64, 4, 4)],
    256: [MatmulTile(64, 64, 128, 4, 5), MatmulTile(64, 128, 64, 4, 4), MatmulTile(128, 128, 64, 8, 5)],
    _MOST_ROWS: [MatmulTile(128, 128, 64, 8, 5), MatmulTile(128, 256, 64, 8, 4)],
}


def tuned_size(rows: int) -> int:
    """The number of rows that is tuned in place of `rows`: the next power of two, within the range."""
    if rows == 1:  # cuBLAS has other kernels for a single row
        return 1
    return min(max(1 << (rows - 1).bit_length(), _FEWEST_ROWS), _MOST_ROWS)


def tiles_for(
    rows: int, matrix: GpuMatrix, dtype: torch.dtype, gpu: Gpu, *, deterministic: bool
) -> Sequence[MatmulTile]:
    """The candidates, with as many stages as fit the card. The last is the baseline that the others are checked by."""
    if dtype == torch.float32:  # no tensor cores
        return [_BASELINE]
    fewest_rows = gpu.fewest_rows_for_int8 if deterministic and matrix.scales is not None else 1
    size_class = next(most for most in _TILES if max(rows, fewest_rows) <= most)
    fitting = []
    for tile in _TILES[size_class]:
        stage_bytes = (tile.rows + tile.columns) * tile.step * dtype.itemsize
        fitting.append(replace(tile, stages=min(tile.stages, gpu.shared_bytes // stage_bytes)))
    return [*fitting, replace(_BASELINE, rows=max(_BASELINE.rows, fewest_rows))]


class Matmuls:
    """Runs each product in the way that the tuner chose when that kind and size first came."""

    def __init__(self, gpu: Gpu, tuner: Tuner, *, deterministic: bool) -> None:
        self._gpu = gpu
        self._tuner = tuner
        self._deterministic = deterministic
        self._chosen: dict[tuple[str, int], MatmulTile | Cublas] = {}

    def matmul(self, x: Tensor, matrix: GpuMatrix, out: Tensor | None = None) -> Tensor:
        """x Wᵀ + b, through the gate if there is one."""
        if out is None:
            out = x.new_empty(len(x), matrix.width)
        rows = tuned_size(len(x))
        key = (matrix.kind, rows)
        if key not in self._chosen:
            self._chosen[key] = self._choose(matrix, rows, x.dtype)
        self._chosen[key].matmul(x, matrix, out)
        return out

    def _choose(self, matrix: GpuMatrix, rows: int, dtype: torch.dtype) -> MatmulTile | Cublas:
        exact = self._deterministic or matrix.fixed_order
        tiles = tiles_for(rows, matrix, dtype, self._gpu, deterministic=exact)
        candidates: list[MatmulTile | Cublas] = [*tiles]
        if not exact:
            likely_best = matrix.scales is None or rows > _MOST_INT8_ROWS
            candidates.insert(0 if likely_best else -1, Cublas())

        def prepare() -> Trial[MatmulTile | Cublas]:
            random_matrix = matrix.with_random_weights()
            checked_rows = max(rows, min(_CHECKED_NUMBERS // matrix.width, _MOST_ROWS))
            x = torch.randn(checked_rows, matrix.weight.shape[1], dtype=dtype, device=matrix.weight.device)

            def result(candidate: MatmulTile | Cublas) -> Tensor:
                out = x.new_zeros(checked_rows, matrix.width)
                candidate.matmul(x, random_matrix, out)
                return out

            timed = x[:rows], random_matrix, x.new_empty(rows, matrix.width)
            return Trial(result, result(tiles[-1]), exact, lambda candidate: candidate.matmul(*timed))

        return self._tuner.choose(f"{rows} rows by {matrix.kind}", candidates, prepare)


@triton.jit(do_not_specialize=["count"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    programs_per_group = _GROUP_ROW_TILES * tl.cdiv(width, COLUMNS)
    first_row_tile = tl.program_id(0) // programs_per_group * _GROUP_ROW_TILES
    row_tiles = tl.minimum(tl.cdiv(count, ROWS) - first_row_tile, _GROUP_ROW_TILES)
    index_in_group = tl.program_id(0) % programs_per_group
    rows = ((first_row_tile + index_in_group % row_tiles) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = index_in_group // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    row_mask = rows < count
    result = matmul_tile(x + rows * depth, row_mask, weight, scales, bias, columns, width, depth, GATED, GELU, STEP)
    tl.store(out + rows[:, None] * width + columns[None, :], result, row_mask[:, None] & (columns < width)[None, :])


@triton.jit
def matmul_tile(
    inputs: tl.tensor,  # each row's address
    row_mask: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """One tile of the result, in float32. A gated weight's up projection starts at row `width`."""
    column_mask = columns < width
    k = tl.arange(0, STEP)
    rows = inputs[:, None] + k[None, :]
    weights = weight + columns.to(tl.int64)[None, :] * depth + k[:, None]
    up_weights = weight + (columns + width).to(tl.int64)[None, :] * depth + k[:, None]
    sums = tl.zeros((inputs.shape[0], columns.shape[0]), tl.float32)
    up_sums = tl.zeros((inputs.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, depth, STEP):
        k_mask = k < depth - start
        values = tl.load(rows + start, row_mask[:, None] & k_mask[None, :], 0.0)
        weight_mask = k_mask[:, None] & column_mask[None, :]
        sums = tl.dot(values, tl.load(weights + start, weight_mask, 0.0).to(values.dtype), sums, input_precision="ieee")
        if GATED:
            up_tile = tl.load(up_weights + start, weight_mask, 0.0).to(values.dtype)
            up_sums = tl.dot(values, up_tile, up_sums, input_precision="ieee")
    sums = _scaled_and_biased(sums, scales, bias, columns, column_mask)
    if GATED:
        sums = gated_activation(sums, _scaled_and_biased(up_sums, scales, bias, columns + width, column_mask), GELU)
    return sums


@triton.jit
def _scaled_and_biased(
    sums: tl.tensor, scales: tl.tensor, bias: tl.tensor, columns: tl.tensor, column_mask: tl.tensor
) -> tl.tensor:
    if scales is not None:
        sums *= tl.load(scales + columns, column_mask, 0.0)[None, :]
    if bias is not None:
        sums += tl.load(bias + columns, column_mask, 0.0).to(tl.float32)[None, :]
    return sums
