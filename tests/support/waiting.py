"""Tests wait for a condition. The deadline only turns a hang into a failure."""

import asyncio
import contextlib
import socket
import time

DEADLINE_S = 60


def wait_for(condition, deadline_s=DEADLINE_S):
    """Polls less often as the wait grows, since each poll takes CPU time from the processes that it waits for."""
    start = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - start
        assert waited_s < deadline_s, "the condition never held"
        time.sleep(min(0.02 + waited_s / 20, 0.25))
    return result


async def until(condition):
    async with asyncio.timeout(DEADLINE_S):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def running(coroutine):
    """Runs it in a task for the length of the block."""
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
