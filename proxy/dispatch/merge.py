"""Joins the journeys of a request's several prompts into one."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from proxy.processing.output_processor import OutputDelta

_BUFFERED_EACH, _BUFFERED = 16, 256  # pieces, for each journey and in all. Past that they wait in their legs.
_ACCEPTED = OutputDelta()


async def merged(dispatcher: Sequence[AsyncGenerator[OutputDelta, None]]) -> AsyncGenerator[OutputDelta, None]:
    """An empty piece once all are accepted, then their pieces as they come. The first to fail ends them all."""
    arrivals = asyncio.Queue[OutputDelta | Exception | None](min(_BUFFERED_EACH * len(dispatcher), _BUFFERED))
    unaccepted = len(dispatcher)

    async def follow(journey: AsyncGenerator[OutputDelta, None]) -> None:
        nonlocal unaccepted
        try:
            async with contextlib.aclosing(journey):
                await anext(journey)
                unaccepted -= 1
                await arrivals.put(_ACCEPTED)
                async for piece in journey:
                    await arrivals.put(piece)
            await arrivals.put(None)
        except Exception as error:
            await arrivals.put(error)

    # The accepted ones are read meanwhile, as another may be waiting for their prefix.
    tasks, held = [asyncio.create_task(follow(journey)) for journey in dispatcher], [OutputDelta()]
    try:
        for _ in tasks:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                if arrival is not _ACCEPTED:
                    held.append(arrival)
                if not unaccepted:
                    ready, held = held, []
                    for piece in ready:
                        yield piece
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
