"""The one way that a Triton kernel is started."""

import contextlib
import threading
from typing import Any

import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)
if INTERPRETED:
    from model_engine.kernels.gpu.interpreter import patch_interpreter

    patch_interpreter()

# The interpreter keeps the current program's id in a global, and a worker launches from two threads.
_ONE_AT_A_TIME = threading.Lock() if INTERPRETED else contextlib.nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    with _ONE_AT_A_TIME:
        kernel[grid](*arguments, **constants)
