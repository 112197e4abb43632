"""Runs background work, at intervals or without end. The proxy goes on serving while such work fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

_RESTART_S = 1.0


async def repeat(name: str, action: Callable[[], Awaitable[object]], period_s: float) -> None:
    """Run `action` until cancelled. A failure is logged once, however long it lasts, and the action is tried again."""
    failing = False
    while True:
        try:
            await action()
        except Exception as error:
            if not failing:
                log.error("%s failed, and is tried again every %g s: %r", name, period_s, error)
            failing = True
        else:
            if failing:
                log.info("%s works again.", name)
            failing = False
        await asyncio.sleep(period_s)


async def keep_running(name: str, job: Callable[[], Awaitable[None]]) -> None:
    """Run `job` until cancelled. If it fails, the answers under way go on and it is started again."""
    task = asyncio.current_task()
    assert task
    last_failure = None
    while True:
        try:
            await job()
        except (Exception, asyncio.CancelledError) as error:  # a cancelled gRPC call raises the second
            if task.cancelling():
                raise
            if repr(error) != last_failure:
                log.error("%s failed, and is started again: %r", name, error)
            last_failure = repr(error)
        await asyncio.sleep(_RESTART_S)
