"""Runs a process's long-lived tasks, and stops them in the reverse order of their start."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any


class TaskStack(contextlib.AsyncExitStack):
    """An exit stack that also owns tasks. Each group of tasks has stopped in full before the next is cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, *coroutines: Coroutine[Any, Any, None]) -> None:
        """Start a group of tasks, which will be stopped together."""
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        self._tasks += tasks

        async def stop() -> None:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.push_async_callback(stop)

    async def watch(self, timeout_s: float | None = None) -> None:
        """Wait for that long, or until all tasks have ended. Raises at once the error of a task that fails."""
        done, _ = await asyncio.wait(self._tasks, timeout=timeout_s, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()
