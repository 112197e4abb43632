"""The bytes of the second tier, and the task that carries out a pool's moves. See serving_core/kv/offload_pool.py."""

import asyncio
import contextlib
import logging
import mmap
import os
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from kv_transfer.transports.base import KVBuffers, TransferError
from serving_core.kv.block_pool import OffloadOp

log = logging.getLogger(__name__)

HUNG_S = 60.0


class Storage(Protocol):
    def write(self, offset: int, source: memoryview) -> None: ...

    def read(self, offset: int, target: memoryview) -> None: ...


class MemoryStorage:
    def __init__(self, size_bytes: int) -> None:
        self._bytes = np.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)

    def write(self, offset: int, source: memoryview) -> None:
        self._bytes[offset : offset + len(source)] = np.asarray(source)

    def read(self, offset: int, target: memoryview) -> None:
        np.asarray(target)[:] = self._bytes[offset : offset + len(target)]


class FileStorage:
    """The file has no name, so no one else opens it and it goes with the process. Its space is taken at once."""

    def __init__(self, size_bytes: int, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._file.fileno(), 0, size_bytes)

    def write(self, offset: int, source: memoryview) -> None:
        if os.pwrite(self._file.fileno(), source, offset) < len(source):
            raise OSError("a write was cut short")

    def read(self, offset: int, target: memoryview) -> None:
        if os.preadv(self._file.fileno(), [target], offset) < len(target):
            raise OSError("a read was cut short")


class OffloadStore:
    """One rank's part of every offloaded block."""

    def __init__(self, medium: Storage, pieces: KVBuffers, block_bytes: int) -> None:
        self._medium, self._pieces, self._block_bytes = medium, pieces, block_bytes

    async def copy(self, blocks: Sequence[int], offload_slots: Sequence[int], *, is_save: bool) -> None:
        """Raises `TransferError`. Once it has returned, raised or been cancelled, it leaves the blocks alone."""
        most = self._pieces.max_batch_blocks
        for start in range(0, len(blocks), most):
            piece, own = self._pieces.of(blocks[start : start + most]), offload_slots[start : start + most]
            if is_save:
                await self._copy(self._medium.write, own, await piece.read())
            else:
                async with piece.writing() as buffers:
                    await self._copy(self._medium.read, own, buffers)

    async def _copy(
        self, copy: Callable[[int, memoryview], None], offload_slots: Sequence[int], buffers: Sequence[memoryview]
    ) -> None:
        size = self._block_bytes
        blocks = [buffer[start : start + size] for buffer in buffers for start in range(0, len(buffer), size)]

        def copy_all() -> None:
            for place, block in zip(offload_slots, blocks, strict=True):
                copy(place * size, block)

        copying = asyncio.get_running_loop().run_in_executor(None, copy_all)
        try:
            await asyncio.shield(copying)
        except OSError as error:
            raise TransferError(error.strerror or str(error)) from error
        finally:
            while not copying.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([copying])


class Mover(Protocol):
    async def next_offload_op(self) -> OffloadOp: ...

    def finish_offload_op(self, move: OffloadOp, *, failed: bool = False) -> None: ...


async def run_offload_ops(
    pool: Mover, carry: Callable[[OffloadOp], Awaitable[None]], on_hang: Callable[[], None]
) -> None:
    """Until cancelled, or until a move fails."""
    while True:
        move = await pool.next_offload_op()
        alarm = asyncio.get_running_loop().call_later(HUNG_S, on_hang)
        try:
            await carry(move)
        except TransferError as error:
            log.error(
                "Offloaded KV could not be %s (%s). Going on without it.", "saved" if move.is_save else "read", error
            )
            pool.finish_offload_op(move, failed=True)
            return
        finally:
            alarm.cancel()
        pool.finish_offload_op(move)
