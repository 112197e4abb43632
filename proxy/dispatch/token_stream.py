"""One request's tokens, from the retry loops of all its prompts."""

import asyncio
from collections import deque
from typing import NamedTuple

from proxy.dispatch.retry_loop import RetryLoop
from proxy.processing.events import Accepted, WorkerOutput

# Outputs that wait to be merged, for each prompt and in all. Past that, they wait in their attempts' queues.
_MERGED_PER_PROMPT = 16
_MERGED_IN_ALL = 256


class _Failure(NamedTuple):
    loop: RetryLoop
    error: Exception


class TokenStream:
    """Call `wait_until_accepted`, then `read` while any choice is open. Either may raise `ApiError`.

    Most requests have one retry loop, which is read directly. Where there are several, each is read by a task of its
    own, into one queue.
    """

    def __init__(self, loops: list[RetryLoop]) -> None:
        """`loops` has one for each prompt."""
        self._first_loops = loops
        self._loops: dict[tuple[int, int], RetryLoop] = {}  # by prompt and choice
        self._only_loop = loops[0] if len(loops) == 1 else None
        self._tasks: list[asyncio.Task[None]] = []
        limit = min(_MERGED_PER_PROMPT * len(loops), _MERGED_IN_ALL)
        self._merged = asyncio.Queue[Accepted | WorkerOutput | _Failure](limit)
        self._early_outputs = deque[WorkerOutput]()  # that came before the last prompt was accepted
        for loop in loops:
            self._register(loop)

    async def wait_until_accepted(self) -> None:
        """Return once workers have accepted every prompt."""
        if self._only_loop:
            await self._only_loop.start()
            return
        for loop in self._first_loops:
            self._tasks.append(asyncio.create_task(self._merge(loop, is_accepted=False)))
        # The accepted prompts are read meanwhile, as another may be waiting for their prefix.
        unaccepted = len(self._first_loops)
        while unaccepted:
            item = await self._next_merged()
            if isinstance(item, Accepted):
                unaccepted -= 1
            else:
                self._early_outputs.append(item)

    async def read(self) -> WorkerOutput:
        if self._only_loop:
            output = await self._only_loop.read()
            if output is not None:
                return output
            self._fork(self._only_loop)
            self._only_loop = None
        if self._early_outputs:
            return self._early_outputs.popleft()
        item = await self._next_merged()
        assert isinstance(item, WorkerOutput)
        return item

    def abort_choice(self, prompt_index: int, choice: int) -> None:
        """Stop the work on one choice. Tokens of it that are already on their way may still be read."""
        self._loops[prompt_index, choice].abort_choice(choice)

    async def close(self) -> None:
        """Cancel all that is still under way."""
        for task in self._tasks:
            task.cancel()
        for loop in self._loops.values():
            loop.close()
        if self._tasks:
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _merge(self, loop: RetryLoop, *, is_accepted: bool) -> None:
        try:
            if not is_accepted:
                await loop.start()
                await self._merged.put(Accepted())
            while (output := await loop.read()) is not None:
                await self._merged.put(output)
            self._fork(loop)
        except Exception as error:
            await self._merged.put(_Failure(loop, error))

    async def _next_merged(self) -> Accepted | WorkerOutput:
        while True:
            item = await self._merged.get()
            if not isinstance(item, _Failure):
                return item
            if item.loop.open_choices:  # else a stop string in its last outputs has made the failure harmless
                raise item.error

    def _fork(self, loop: RetryLoop) -> None:
        for child in loop.fork():
            self._register(child)
            self._tasks.append(asyncio.create_task(self._merge(child, is_accepted=True)))

    def _register(self, loop: RetryLoop) -> None:
        for choice in loop.open_choices:
            self._loops[loop.prompt_index, choice] = loop
