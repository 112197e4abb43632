"""Lists the ways to run a dense quantised product, for the tuner."""

from torch import Tensor

from model_engine.kernels.gpu.card import Gpu
from model_engine.kernels.gpu.quantized.libraries import DequantizeAndCublas, ScaledMm
from model_engine.kernels.gpu.quantized.matrix import QuantizedMatrix
from model_engine.kernels.gpu.quantized.tiles import QuantizedTile, quantized_tiles, split_tiles

QuantizedCandidate = QuantizedTile | DequantizeAndCublas | ScaledMm

_MOST_WIDENED_ROWS = 256  # up to here, widening in registers is likely to beat dequantising for cuBLAS


def quantized_candidates(
    rows: int, matrix: QuantizedMatrix, gpu: Gpu, finished_splits: Tensor, *, deterministic: bool
) -> list[QuantizedCandidate]:
    """The likely best is first, and the baseline last. `deterministic` ones all sum in the order of K."""
    *tiles, baseline = quantized_tiles(rows, matrix, gpu, deterministic=deterministic)
    if deterministic:
        return [*tiles, baseline]
    candidates: list[QuantizedCandidate] = []
    for tile in tiles:
        candidates += [*split_tiles(tile, rows, matrix, gpu, finished_splits), tile]
    if matrix.on_fp8_cores:
        if ScaledMm.suits(matrix, gpu):
            candidates.append(ScaledMm())
    elif rows > _MOST_WIDENED_ROWS:
        candidates.insert(0, DequantizeAndCublas())
    elif rows == _MOST_WIDENED_ROWS:
        candidates.append(DequantizeAndCublas())
    return [*candidates, baseline]
