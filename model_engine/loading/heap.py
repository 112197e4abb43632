"""Gives freed host memory back to the system."""

import contextlib
import ctypes

_LIBC = ctypes.CDLL(None)


def trim_heap() -> None:
    """glibc keeps what was freed between live allocations, which after loading a matrix may be several copies of it."""
    with contextlib.suppress(AttributeError):  # another C library
        _LIBC.malloc_trim(0)
