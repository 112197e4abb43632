"""Patches Triton's interpreter, so that it sums as a GPU does and wastes less time."""

import dataclasses
from typing import Any

import numpy as np
from triton.runtime import interpreter

from model_engine.kernels.gpu.interpreter_types import remember_types

_TERMS = 16  # that a tensor core adds to the accumulator at a time


def patch_interpreter() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    remember_types()

    # It would repeat each integer operation in 64 bits, for an overflow check that is only made in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It would patch all of `triton.language` again at each call of one jitted function from another.
    # A launch patches what Baton's modules use, and the patches for Triton's own modules stay.
    patched_modules = set()
    call_with_patching = interpreter.InterpretedFunction.__call__

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*arguments, **options)
        patched_modules.add(function.fn.__module__)
        return call_with_patching(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call


def _dot(builder: Any, left: Any, right: Any, accumulator: Any, *precision: Any) -> Any:
    """A product in the order of tensor cores, in which a sum does not depend on the tile.

    The interpreter would hand a whole tile to BLAS, whose order does. A deterministic kernel would
    then not be deterministic there.
    """
    rows = left.data.astype(np.float64)
    columns = right.data.astype(np.float64)
    sums = accumulator.data
    for start in range(0, len(columns), _TERMS):
        terms = slice(start, start + _TERMS)
        sums = (sums + rows[:, terms] @ columns[terms]).astype(sums.dtype)
    return interpreter.TensorHandle(sums, accumulator.dtype.scalar)
