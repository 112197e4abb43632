"""What carries a transfer's bytes. Which blocks they are is agreed over gRPC; a transport knows only an id."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

TRANSFER_ID_BYTES = 16
STALL_S = 10.0  # the longest that one piece may take to cross

Move = Callable[[Sequence[memoryview]], Awaitable[None]]


class TransferError(Exception):
    """The bytes did not all arrive, or cannot be vouched for."""


class Transport(Protocol):
    """The contract, which tests/kv_transfer/test_transports.py holds every transport to:

    - The n-th receive of a transfer gets the bytes of its n-th send. The two have the same total size.
    - Transfers do not mix, and the end of one does not harm another.
    - Once a send or receive has returned, raised or been cancelled, its buffers are never touched again.
    - A failure is a `TransferError`. A dead or frozen peer may raise nothing, so callers set a deadline.
    """

    name: str
    address: bytes  # what a peer needs to reach this end

    def sending(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[Move]:
        """Enter it before the receiver learns the id."""

    def receiving(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[Move]: ...

    async def close(self) -> None: ...
