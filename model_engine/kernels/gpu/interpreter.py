"""Patches Triton's interpreter, so that it sums and rounds as a GPU does and wastes less time."""

import dataclasses
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from model_engine.kernels.gpu.interpreter_types import remember_types

_TERMS = 16  # that a tensor core adds to the accumulator at a time
_E4M3 = torch.finfo(torch.float8_e4m3fn)
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def patch_interpreter() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    remember_types()

    # Its own conversions of e4m3 lose the carry of a rounding, and know no NaN.
    convert = interpreter.InterpreterBuilder.create_fp_to_fp

    def convert_e4m3(builder: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.dtype.scalar == tl.float32 and target.scalar == tl.float8e4nv:
            codes = torch.tensor(source.data).clamp(-_E4M3.max, _E4M3.max).to(torch.float8_e4m3fn)
            return interpreter.TensorHandle(codes.view(torch.uint8).numpy(), target.scalar)
        if source.dtype.scalar == tl.float8e4nv and target.scalar == tl.float32:
            return interpreter.TensorHandle(_numbers(source), target.scalar)
        return convert(builder, source, target, rounding)

    interpreter.InterpreterBuilder.create_fp_to_fp = convert_e4m3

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


def _numbers(tensor: Any) -> Any:
    """The interpreter holds e4m3 as bytes."""
    return _E4M3_VALUES[tensor.data] if tensor.dtype.scalar == tl.float8e4nv else tensor.data


def _dot(builder: Any, left: Any, right: Any, accumulator: Any, *precision: Any) -> Any:
    """A product in the order of tensor cores, in which a sum does not depend on the tile.

    The interpreter would hand a whole tile to BLAS, whose order does. A deterministic kernel would
    then not be deterministic there.
    """
    rows = _numbers(left).astype(np.float64)
    columns = _numbers(right).astype(np.float64)
    sums = accumulator.data
    for start in range(0, len(columns), _TERMS):
        terms = slice(start, start + _TERMS)
        sums = (sums + rows[:, terms] @ columns[terms]).astype(sums.dtype)
    return interpreter.TensorHandle(sums, accumulator.dtype.scalar)
