"""Moves a piece's parts as a pipeline: one is gathered or scattered while its neighbour crosses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TypeAlias

from kv_transfer.transports.base import STALL_S, BlockBatch, TransferError

MAX_PARTS_IN_FLIGHT = 2  # at each end of a transfer, each with its staging

Crossing: TypeAlias = AbstractAsyncContextManager[None]


async def overlap(parts: Sequence[BlockBatch], move: Callable[[BlockBatch, Crossing], Awaitable[None]]) -> None:
    """Call `move` for each part, in order, without waiting for the call before it to end.

    `move` uses the wire only inside its `Crossing`, which lets the parts in one at a time and in order.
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
    try:
        async with asyncio.timeout(STALL_S):
            yield
    except TimeoutError:
        raise TransferError(f"the peer stalled for {STALL_S:g} s") from None


async def run_together(moves: Sequence[Awaitable[None]]) -> None:
    """The first failure stops the rest. However often it is cancelled, it ends only once all have stopped."""
    if len(moves) == 1:
        await moves[0]
        return
    tasks = [asyncio.ensure_future(move) for move in moves]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _stop(tasks)


async def _stop(tasks: Sequence[asyncio.Future[None]]) -> None:
    cancelled = False
    for task in tasks:
        task.cancel()
    while not all(task.done() for task in tasks):
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError
