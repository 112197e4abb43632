"""Waits that outlast a cancellation.

Whoever cancels a transfer reuses its blocks at once. So a cancelled call must not return while a
task, a thread or another rank can still touch them.
"""

import asyncio
from collections.abc import Awaitable, Collection, Sequence
from typing import Any


async def wait_until_done(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait for all of `futures`. A cancellation is put off until they are done, and then raised."""
    cancelled = False
    while not all(future.done() for future in futures):
        try:
            await asyncio.wait(futures)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError


async def run_together(calls: Sequence[Awaitable[None]]) -> None:
    """Run the calls concurrently. The first failure cancels the rest.

    However often it is cancelled, it returns only once all of them have stopped.
    """
    if len(calls) == 1:
        await calls[0]
        return
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await wait_until_done(tasks)
