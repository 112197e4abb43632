"""Pieces of a pool in host memory."""

import asyncio
import contextlib
import ctypes
import mmap
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kv_transfer.seal import SEAL_BYTES, check_seal
from kv_transfer.transport import Staging
from serving_core.sharding import Cut

_PIECE_BYTES = 8 << 20
_MADV_POPULATE_WRITE = 23  # from Linux 5.14; an older one refuses it


@dataclass(frozen=True)
class HostPiece:
    buffers: Sequence[memoryview]

    async def read(self) -> Sequence[memoryview]:
        return self.buffers

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[Sequence[memoryview]]:
        yield self.buffers

    async def pack(self, seal: bytes) -> Staging:
        return np.concatenate([*self.buffers, np.frombuffer(seal, np.uint8)])

    def blank(self) -> Staging:
        return np.empty(sum(map(len, self.buffers)) + SEAL_BYTES, np.uint8)

    async def unpack(self, staging: Staging, seal: bytes) -> None:
        check_seal(staging[-SEAL_BYTES:].tobytes(), seal)
        rest = staging.data
        for buffer in self.buffers:
            buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]


@dataclass(frozen=True)
class CutPiece:
    """Its bytes lie in many short runs, so they cross as one copy."""

    pool: NDArray[np.uint8]  # the cut of every block
    blocks: Sequence[int]

    async def read(self) -> Sequence[memoryview]:
        return [np.ascontiguousarray(self.pool[list(self.blocks)]).reshape(-1).data]

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[Sequence[memoryview]]:
        yield [(staging := self.blank())[:-SEAL_BYTES].data]
        self._scatter(staging)

    async def pack(self, seal: bytes) -> Staging:
        return await HostPiece(await self.read()).pack(seal)

    def blank(self) -> Staging:
        return np.empty(len(self.blocks) * self.pool[0].size + SEAL_BYTES, np.uint8)

    async def unpack(self, staging: Staging, seal: bytes) -> None:
        check_seal(staging[-SEAL_BYTES:].tobytes(), seal)
        self._scatter(staging)

    def _scatter(self, staging: Staging) -> None:
        self.pool[list(self.blocks)] = staging[:-SEAL_BYTES].reshape(-1, *self.pool.shape[1:])


class HostPieces:
    def __init__(self, block_bytes: Callable[[int], memoryview], by_head: NDArray[np.uint8] | None = None) -> None:
        """`by_head` is the same memory, as [block, layer, keys or values, head, byte]."""
        self._block_bytes, self._by_head = block_bytes, by_head
        self.most_blocks = max(1, _PIECE_BYTES // len(block_bytes(0)))
        self._resident: set[int] = set()

    def of(self, blocks: Sequence[int], cut: Cut | None = None) -> HostPiece | CutPiece:
        if cut is None:
            return HostPiece([self._block_bytes(block) for block in blocks])
        assert self._by_head is not None
        return CutPiece(
            self._by_head[:, cut.layers.start : cut.layers.stop, :, cut.heads.start : cut.heads.stop], blocks
        )

    def expect(self, blocks: Sequence[int]) -> None:
        """Memory that is touched for the first time takes longer to get than its bytes take to come."""
        if sys.platform == "linux" and (fresh := set(blocks) - self._resident):
            self._resident |= fresh
            asyncio.get_running_loop().run_in_executor(None, _populate, list(map(self._block_bytes, sorted(fresh))))


def _populate(buffers: Sequence[memoryview]) -> None:
    madvise = ctypes.CDLL(None).madvise  # unlike mmap's, it lets go of the GIL
    for buffer in buffers:
        page, offset = divmod(np.asarray(buffer).ctypes.data, mmap.PAGESIZE)
        madvise(ctypes.c_void_p(page * mmap.PAGESIZE), ctypes.c_size_t(offset + len(buffer)), _MADV_POPULATE_WRITE)
