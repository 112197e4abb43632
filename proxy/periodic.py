"""Runs background work at intervals. The proxy goes on serving while such work fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)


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
