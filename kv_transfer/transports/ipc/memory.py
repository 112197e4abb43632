"""The interface to memory that two processes share, and its implementation on a CPU."""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from kv_transfer.transports.base import HOST_PART_BYTES, Staging
from serving_core.errors import SetupError

_CLOSE_ON_EXEC = 1


@dataclass
class Region:
    """Memory that two processes can have in common, as one of them has it mapped."""

    data: Staging
    release: Callable[[], None]

    def close(self) -> None:
        self.data = None
        self.release()


class SharedMemory(Protocol):
    """Exports memory to other processes, and maps theirs.

    Each call may take milliseconds, may come from any thread, and raises `OSError` if the system
    refuses. torch raises `RuntimeError` where it cannot reach a GPU's memory.
    """

    staging_bytes: int
    part_bytes: int

    def export(self, size_bytes: int, label: bytes) -> tuple[Region, bytes]:
        """New memory that starts with `label`, and the handle by which another process opens it."""

    def open(self, handle: bytes, size_bytes: int) -> Region: ...

    def read(self, data: Staging) -> bytes: ...


class HostMemory:
    """`SharedMemory` in a memfd, which is freed with the last process that has it.

    Linux lets only processes of the same user open it, through /proc.
    """

    staging_bytes = 256 << 20  # only the pages that are used take memory
    part_bytes = HOST_PART_BYTES

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise SetupError(f"--transport ipc needs Linux, and this is {sys.platform}. Use --transport tcp.")

    def export(self, size_bytes: int, label: bytes) -> tuple[Region, bytes]:
        name = secrets.token_hex(8)
        libc = ctypes.CDLL(None, use_errno=True)  # conda's Python is built without os.memfd_create
        descriptor = libc.memfd_create(f"baton-{name}".encode(), _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size_bytes)
        os.write(descriptor, label)
        return _map(descriptor, size_bytes), f"{os.getpid()} {descriptor} {name}".encode()

    def open(self, handle: bytes, size_bytes: int) -> Region:
        pid, descriptor, name = handle.decode().split()
        path = Path(f"/proc/{int(pid)}/fd/{int(descriptor)}")
        if str(path.readlink()) != f"/memfd:baton-{name} (deleted)":
            raise OSError("the two processes are not in one PID namespace")
        return _map(os.open(path, os.O_RDWR), size_bytes)

    def read(self, data: Staging) -> bytes:
        return bytes(data)


def _map(descriptor: int, size_bytes: int) -> Region:
    """The region takes the descriptor over."""
    try:
        mapping = mmap.mmap(descriptor, size_bytes)
    except (OSError, ValueError) as error:
        os.close(descriptor)
        raise OSError(str(error)) from error

    def release() -> None:
        os.close(descriptor)
        # If a traceback still has a view, the mapping is closed when that is collected.
        with contextlib.suppress(BufferError):
            mapping.close()

    return Region(np.frombuffer(mapping, np.uint8), release)
