"""Pieces of a pool in host memory."""

import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kv_transfer.seal import SEAL_BYTES, check_seal
from kv_transfer.transport import Staging

_PIECE_BYTES = 8 << 20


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


class HostPieces:
    def __init__(self, block_bytes: Callable[[int], memoryview]) -> None:
        self._block_bytes = block_bytes
        self.most_blocks = max(1, _PIECE_BYTES // len(block_bytes(0)))

    def of(self, blocks: Sequence[int]) -> HostPiece:
        return HostPiece([self._block_bytes(block) for block in blocks])
