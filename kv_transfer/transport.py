"""What carries a transfer's bytes. Which blocks they are is agreed over gRPC; a transport knows only an id."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias

from serving_core.sharding import Cut

TRANSFER_ID_BYTES = 16
STALL_S = 10.0  # the longest that one piece may take to cross

Staging: TypeAlias = Any  # flat bytes: a NumPy array, or a CUDA tensor


class TransferError(Exception):
    """The bytes did not all arrive, or cannot be vouched for."""


class Piece(Protocol):
    """Some blocks of a pool, in host or GPU memory, as the bytes that cross.

    A socket reads and writes host buffers. UCX and NCCL move one sealed staging buffer, which lies where the pool does.
    Once a call has returned, raised or been cancelled, nothing more is read from the pool or written to it.
    """

    async def read(self) -> Sequence[memoryview]:
        """The bytes in host memory: the blocks themselves, or a copy."""

    def writing(self) -> AbstractAsyncContextManager[Sequence[memoryview]]:
        """Host buffers to fill. Their bytes are in the blocks once the context has ended well."""

    async def pack(self, seal: bytes) -> Staging: ...

    def blank(self) -> Staging:
        """A buffer to receive a packed piece in."""

    async def unpack(self, staging: Staging, seal: bytes) -> None:
        """Raises `TransferError` on another seal, and the blocks may then hold anything."""


class Pieces(Protocol):
    most_blocks: int  # in one piece. It bounds what one deadline covers, and what a transport has to stage.

    def of(self, blocks: Sequence[int], cut: Cut | None = None) -> Piece:
        """With a `cut`, only those layers and heads of each."""

    def expect(self, blocks: Sequence[int]) -> None:
        """A hint that these are to be received next. It changes no byte."""


Move = Callable[[Piece], Awaitable[None]]


class Transport(Protocol):
    """The contract, which tests/kv_transfer/test_transports.py holds every transport to:

    - The n-th receive of a transfer gets the bytes of its n-th send. The two have the same total size.
    - Transfers do not mix, and the end of one does not harm another.
    - Once a send or receive has returned, raised or been cancelled, its piece's blocks are never touched again.
    - A failure is a `TransferError`. A dead or frozen peer may raise nothing, so callers set a deadline.
    """

    name: str
    address: bytes  # what a peer needs to reach this end

    def sending(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[Move]:
        """Enter it before the receiver learns the id."""

    def receiving(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[Move]: ...

    async def close(self) -> None: ...
