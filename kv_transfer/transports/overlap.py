"""Pipelines a batch's parts: one is gathered or scattered while its neighbour is on the wire."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias

from kv_transfer.cancellation import run_together
from kv_transfer.transports.base import STALL_S, BlockBatch, TransferError

MAX_PARTS_IN_FLIGHT = 2  # at each end of a transfer, each with its staging

# Entered while a part uses the wire. It lets the parts in one at a time, and in order.
Crossing: TypeAlias = AbstractAsyncContextManager[None]


async def overlap(parts: Sequence[BlockBatch], move: Callable[[BlockBatch, Crossing], Awaitable[None]]) -> None:
    """Call `move` for each part, in order, without waiting for the call before it to end.

    `move` may use the wire only inside the `Crossing` that it is given.
    """
    crossed = [asyncio.Event() for _ in parts]
    remaining = enumerate(parts)

    @contextlib.asynccontextmanager
    async def crossing(index: int) -> AsyncIterator[None]:
        if index:
            await crossed[index - 1].wait()
        async with stall_deadline():
            yield
        crossed[index].set()

    async def move_remaining() -> None:
        for index, part in remaining:
            await move(part, crossing(index))

    await run_together([move_remaining() for _ in parts[:MAX_PARTS_IN_FLIGHT]])


@contextlib.asynccontextmanager
async def stall_deadline() -> AsyncIterator[None]:
    """Raise `TransferError` if the block takes longer than `STALL_S`."""
    try:
        async with asyncio.timeout(STALL_S):
            yield
    except TimeoutError:
        raise TransferError(f"the peer stalled for {STALL_S:g} s") from None
