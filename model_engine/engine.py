"""A scheduler and a runner, stepped by a thread of their own.

One lock guards the scheduler. It is held to plan and to commit, never while the model runs, so the event loop can
add, remove and fetch in the middle of a step. All public methods are for the event loop.

Where the runner can queue a step behind the one that is running, the thread keeps one ahead: it plans and launches
step n + 1, and only then waits for step n.
"""

import asyncio
import contextlib
import threading
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence

from model_engine.runner import Collect, Runner
from serving_core.block_keys import BlockKey, KeyChain
from serving_core.block_pool import Lease
from serving_core.errors import QueueFull
from serving_core.grammar import Grammars, Matchers
from serving_core.messages import baton_pb2 as pb
from serving_core.messages.convert import sampling_from
from serving_core.request import Capacity, Part, Request, State
from serving_core.scheduler import Scheduler
from serving_core.steering import Steering
from serving_core.step import Chunk, Event


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, capacity: Capacity, model_key: bytes, grammars: Grammars
    ) -> None:
        self.limits, self.capacity = scheduler.limits, capacity
        self.pieces = runner.pieces
        self.cache_changed = asyncio.Event()
        self._scheduler, self._runner, self._model_key = scheduler, runner, model_key
        self._matchers = Matchers(grammars)
        self._lock = threading.Condition()
        self._stopping = False
        self._steps = self._computed_tokens = self._largest_batch = 0
        self._listeners: dict[Request, asyncio.Queue[Event]] = {}  # a queue is bounded by its request's tokens
        self._progress = asyncio.Event()  # pulsed whenever a block may have been filled or a hold may have ended

    async def run(self) -> None:
        """Step until cancelled. An error in a step ends it, and should end the process."""
        try:
            await asyncio.to_thread(self._loop, asyncio.get_running_loop())
        finally:
            with self._changing():
                self._stopping = True

    @contextlib.asynccontextmanager
    async def open(self, job: pb.Job, part: Part) -> AsyncIterator[tuple[Request, asyncio.Queue[Event]]]:
        """A checked request, not yet added, and its events. Leaving the block frees all that it holds."""
        tokens, sampling = list(job.prompt), sampling_from(job.sampling)
        self.capacity.check(tokens, 1 if part is Part.PREFILL else sampling.max_tokens)
        self.capacity.check_sampling(sampling)
        # Checked here alone, and counting those that wait on a peer, so that an accepted request is never refused.
        if sum(other.state in (State.NEW, State.WAITING) for other in self._listeners) >= self.limits.waiting:
            raise QueueFull(f"{self.limits.waiting} requests are already waiting (--max-waiting). Try again shortly.")
        keys = KeyChain(self._model_key, job.tenant, self.limits.block_size)
        request = Request(uuid.uuid4().hex, tokens, sampling, keys, part)
        self._listeners[request] = asyncio.Queue()
        try:
            matcher = await self._matchers.get(job.grammar, job.tenant) if job.grammar else None
            request.steering = Steering.of(sampling, job.prompt, matcher)
            yield request, self._listeners[request]
        finally:
            del self._listeners[request]
            with self._changing():
                for part_of_it in (request, *request.branches.values()):
                    self._scheduler.remove(part_of_it)
                request.branches.clear()  # they point back at it, and would wait for the collector
            self._deliver([])

    def add(self, request: Request) -> None:
        with self._changing():
            self._scheduler.add(request)

    def received(self, request: Request, first_tokens: Sequence[int], length: int) -> None:
        with self._changing():
            self._scheduler.received(request, first_tokens, length)

    def recompute(self, request: Request, first_tokens: Sequence[int]) -> None:
        with self._changing():
            self._scheduler.recompute(request, first_tokens)

    def abandon(self, request_id: str, choice: int) -> None:
        with self._changing():
            for request in self._listeners:
                if request.id == request_id:
                    self._scheduler.abandon(request, choice)

    async def pin(self, lease: Lease, keys: Sequence[BlockKey], hold_id: str) -> int:
        while True:
            with self._lock:
                if hold_id and not self.holds(hold_id):
                    return 0
                if (count := self._scheduler.pool.acquire(lease, keys)) or not hold_id:
                    return count or 0
            await self._progress.wait()

    def unpin(self, lease: Lease) -> None:
        with self._changing():
            self._scheduler.pool.release(lease)

    def holds(self, hold_id: str) -> bool:
        with self._lock:
            return hold_id in self._scheduler.requests

    def load(self) -> pb.Load:
        with self._lock:
            scheduler = self._scheduler
            return pb.Load(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) + len(scheduler.receiving),
                blocks_held=scheduler.pool.held,
                preemptions=scheduler.preemptions,
                steps=self._steps,
                computed_tokens=self._computed_tokens,
                largest_batch=self._largest_batch,
            )

    def report(self, *, snapshot: bool) -> pb.Report:
        with self._lock:
            stored, evicted = self._scheduler.pool.take_changes()
            if snapshot:
                stored, evicted = self._scheduler.pool.stored_keys(), []
        return pb.Report(load=self.load(), snapshot=snapshot, stored=stored, evicted=evicted)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            yield
            self._lock.notify()

    def _loop(self, event_loop: asyncio.AbstractEventLoop) -> None:
        scheduler = self._scheduler
        under_way: deque[tuple[list[Chunk], Collect]] = deque()
        while True:
            with self._lock:
                if self._stopping:
                    return
                chunks = scheduler.plan(time.monotonic())
                if events := scheduler.take_events():
                    event_loop.call_soon_threadsafe(self._deliver, events)
                if not chunks and not under_way:
                    deadline = scheduler.next_deadline
                    self._lock.wait(None if deadline is None else deadline - time.monotonic())
                    continue
            if chunks:
                under_way.append((chunks, self._runner.launch(chunks)))
                if self._runner.runs_ahead and len(under_way) == 1:
                    continue
            chunks, collect = under_way.popleft()
            tokens = collect()
            with self._lock:
                scheduler.commit(chunks, tokens, time.monotonic())
                self._steps += 1
                self._computed_tokens += sum(len(chunk.tokens) for chunk in chunks)
                self._largest_batch = max(self._largest_batch, len(chunks))
                event_loop.call_soon_threadsafe(self._deliver, scheduler.take_events())

    def _deliver(self, events: Sequence[Event]) -> None:
        for event in events:
            if queue := self._listeners.get(event.request.stem or event.request):
                queue.put_nowait(event)
        self._progress.set()
        self._progress.clear()
        if self._scheduler.pool.has_changes:
            self.cache_changed.set()
