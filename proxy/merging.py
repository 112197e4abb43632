"""Joins the journeys of a request's several prompts into one."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from proxy.choices import Piece

_BUFFERED = 256  # pieces; past that, a slow client holds the workers' streams back


async def merged(journeys: Sequence[AsyncGenerator[Piece, None]]) -> AsyncGenerator[Piece, None]:
    """An empty piece once all are accepted, then their pieces as they come. The first to fail ends them all."""
    arrivals = asyncio.Queue[Piece | Exception | None](_BUFFERED)
    everyone = asyncio.Barrier(len(journeys))

    async def follow(journey: AsyncGenerator[Piece, None]) -> None:
        try:
            async with contextlib.aclosing(journey):
                accepted = await anext(journey)
                if await everyone.wait() == 0:
                    arrivals.put_nowait(accepted)
                await everyone.wait()
                async for piece in journey:
                    await arrivals.put(piece)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    tasks = [asyncio.create_task(follow(journey)) for journey in journeys]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
