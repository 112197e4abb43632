"""Makes Triton's interpreter sum a product in a GPU's order.

Tensor cores add 16 terms at a time to the accumulator, so a sum does not depend on the tile. The interpreter hands a
whole tile to BLAS, whose order does, and a deterministic kernel would not be deterministic there.
"""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TERMS = 16


def sum_as_tensor_cores() -> None:
    InterpreterBuilder.create_dot = _dot


def _dot(builder: Any, left: Any, right: Any, accumulator: Any, *precision: Any) -> Any:
    rows, columns, sums = left.data.astype(np.float64), right.data.astype(np.float64), accumulator.data
    for start in range(0, len(columns), _TERMS):
        terms = slice(start, start + _TERMS)
        sums = (sums + rows[:, terms] @ columns[terms]).astype(sums.dtype)
    return TensorHandle(sums, accumulator.dtype.scalar)
