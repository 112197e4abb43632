"""A scheduler and a runner, stepped by a thread of their own.

One lock guards the scheduler. It is held to plan and to commit, never while the model runs, so the event loop can
add, remove and fetch in the middle of a step. All public methods are for the event loop.

Where the runner can queue a step behind the one that is running, the thread keeps one ahead: it plans and launches
step n + 1, and only then waits for step n. For a pipeline it keeps a step under way for each stage.
"""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import cast

from kv_transfer.transports.base import BlockBatches
from model_engine.runners.cpu import Collect, Runner
from model_engine.step_stats import TICK_S, StepStats
from serving_core.cost_model.step_time import StepTime, backlog_s
from serving_core.errors import Unavailable
from serving_core.kv.block_hash import BlockHasher, BlockKey
from serving_core.kv.block_pool import BlockTable, OffloadOp
from serving_core.kv.offload_pool import OffloadPool
from serving_core.logits.grammar import Grammars, Matchers
from serving_core.logits.processors import LogitsProcessor
from serving_core.request import Capacity, Phase, Request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.convert import sampling_from
from serving_core.scheduling.admission import check_queue
from serving_core.scheduling.outputs import Chunk, Event
from serving_core.scheduling.scheduler import Scheduler

_GIVE_UP_S = 60.0  # on a hung step


class StepHung(Exception):
    """Its thread cannot be stopped, so only ending the process frees the device."""


class Engine:
    def __init__(
        self, scheduler: Scheduler, runner: Runner, capacity: Capacity, model_key: bytes, grammars: Grammars
    ) -> None:
        self.limits, self.capacity = scheduler.limits, capacity
        self.pieces: BlockBatches = runner.pieces
        self.cache_changed = asyncio.Event()  # or anything else that the next report should tell soon
        self.transfers: Callable[[], pb.Load] = pb.Load  # its fields on them; set by whoever fetches for this engine
        # Held while a step is collected, which for a worker of several ranks is all of its time on this device.
        self.step_turn: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._scheduler, self._runner, self._model_key = scheduler, runner, model_key
        self._matchers = Matchers(grammars)
        self._lock = threading.Condition()
        self._stopping = False
        self.step_stats, self.draining = StepStats(), False
        scheduler.step_time = self.step_stats.fit.last_model
        self._listeners: dict[Request, asyncio.Queue[Event]] = {}  # a queue is bounded by its request's tokens
        self._dismissals: dict[Request, asyncio.Timeout] = {}
        self._progress = asyncio.Event()  # pulsed whenever a block may have been filled or a hold may have ended
        self._moves_queued = asyncio.Event()

    @property
    def open_requests(self) -> int:
        return len(self._listeners)

    async def run(self) -> None:
        """Step until cancelled. An error in a step ends it, as does one that hangs, and should end the process."""
        stepping = asyncio.ensure_future(asyncio.to_thread(self._loop, asyncio.get_running_loop()))
        try:
            while not (await asyncio.wait([stepping], timeout=TICK_S))[0]:
                was_stalled = bool(self.step_stats.stalled_s)
                self.step_stats.tick()
                if bool(self.step_stats.stalled_s) != was_stalled:
                    self.cache_changed.set()
                if self.step_stats.stalled_s and not was_stalled:
                    self.dismiss_all()
                if self.step_stats.stalled_s > _GIVE_UP_S:
                    raise StepHung
            stepping.result()
        finally:
            stepping.cancel()
            with self._changing():
                self._stopping = True

    @contextlib.asynccontextmanager
    async def until_dismissed(self, request: Request) -> AsyncIterator[None]:
        """Raises `Unavailable` out of whatever the block is waiting for, when `dismiss_all` is called."""
        try:
            async with asyncio.timeout(None) as self._dismissals[request]:
                yield
        except TimeoutError:
            if not self._dismissals[request].expired():
                raise
            raise Unavailable("it is draining" if self.draining else "a step has hung") from None
        finally:
            self._dismissals.pop(request, None)

    def dismiss_all(self) -> None:
        """Give every request up, for another worker to go on with."""
        for dismissal in self._dismissals.values():
            if not dismissal.expired():
                dismissal.reschedule(0)

    def set_mixed_tokens(self, tokens: int | None) -> None:
        with self._changing():
            self.limits = self._scheduler.limits = self.limits.with_mixed_tokens(tokens)

    @contextlib.asynccontextmanager
    async def open(self, job: pb.EngineRequest, part: Phase) -> AsyncIterator[tuple[Request, asyncio.Queue[Event]]]:
        """A checked request, not yet added, and its events. Leaving the block frees all that it holds."""
        if self.draining or self.step_stats.stalled_s:
            raise Unavailable("it is draining" if self.draining else "a step has hung")
        tokens, sampling = list(job.prompt), sampling_from(job.sampling)
        self.capacity.check(tokens, 1 if part is Phase.PREFILL else sampling.max_tokens)
        self.capacity.check_sampling(sampling)
        check_queue(self._listeners, self.limits)
        keys = BlockHasher(self._model_key, job.tenant, self.limits.block_size)
        request = Request(
            uuid.uuid4().hex, tokens, sampling, keys, part, origin=job.origin, tpot_s=job.tpot_s or math.inf
        )
        self._listeners[request] = asyncio.Queue()
        self.cache_changed.set()  # other proxies route by this load too
        try:
            matcher = await self._matchers.get(job.grammar, job.tenant) if job.grammar else None
            request.logits_processor = LogitsProcessor.of(sampling, job.prompt, matcher)
            yield request, self._listeners[request]
        finally:
            del self._listeners[request]
            with self._changing():
                for part_of_it in (request, *request.children.values()):
                    self._scheduler.remove(part_of_it)
                request.children.clear()  # they point back at it, and would wait for the collector
            self._deliver([])
            self.cache_changed.set()

    def add(self, request: Request) -> None:
        with self._changing():
            self._scheduler.add(request)

    def received(self, request: Request, first_tokens: Sequence[int], length: int) -> None:
        with self._changing():
            self._scheduler.received(request, first_tokens, length)

    def recompute(self, request: Request, first_tokens: Sequence[int]) -> None:
        with self._changing():
            self._scheduler.recompute(request, first_tokens)

    def abort_choice(self, request_id: str, choice: int) -> None:
        with self._changing():
            for request in self._listeners:
                if request.id == request_id:
                    self._scheduler.abort_choice(request, choice)

    async def pin(self, block_table: BlockTable, keys: Sequence[BlockKey], hold_id: str) -> int:
        while True:
            with self._lock:
                if hold_id and not self.holds(hold_id):
                    return 0
                recalled = not hold_id and self._scheduler.pool.prefetch(keys)
                if not recalled and ((count := self._scheduler.pool.acquire(block_table, keys)) or not hold_id):
                    return count or 0
            self._note_moves()
            await self._progress.wait()

    def reserve(self, block_table: BlockTable, keys: Sequence[BlockKey]) -> int | None:
        with self._lock:
            hits = self._scheduler.pool.acquire(block_table, keys, len(keys))
        self._note_moves()
        return hits

    async def until_writable(self, blocks: Sequence[int]) -> None:
        while True:
            with self._lock:
                if self._scheduler.pool.is_writable(blocks):
                    return
            await self._progress.wait()

    async def next_move(self) -> OffloadOp:
        pool = cast(OffloadPool, self._scheduler.pool)
        while not pool.has_moves:
            self._moves_queued.clear()
            await self._moves_queued.wait()
        with self._lock:
            return pool.take_move()

    def end_move(self, move: OffloadOp, *, failed: bool = False) -> None:
        pool = cast(OffloadPool, self._scheduler.pool)
        with self._changing():
            (pool.close_tier if failed else pool.end_move)(move)
        self._deliver([])

    def publish(self, block_table: BlockTable, keys: Sequence[BlockKey], start: int, *, lent: bool) -> None:
        with self._lock:
            for index, key in enumerate(keys, start):
                self._scheduler.pool.publish(block_table, index, key)
            if lent:
                self._scheduler.pool.mark_copies(block_table.blocks[start : start + len(keys)])

    def show(self, block_table: BlockTable, keys: Sequence[BlockKey]) -> None:
        with self._lock:
            for index, key in enumerate(keys):
                self._scheduler.pool.publish(block_table, index, key, partial=True)

    def unpin(self, block_table: BlockTable) -> None:
        with self._changing():
            self._scheduler.pool.release(block_table)

    def holds(self, hold_id: str) -> bool:
        with self._lock:
            return hold_id in self._scheduler.requests

    def load(self) -> pb.Load:
        step_stats, step_time = self.step_stats, self.step_stats.fit.model()
        with self._lock:
            scheduler = self._scheduler
            load = pb.Load(
                running=len(scheduler.running),
                waiting=len(scheduler.waiting) + len(scheduler.receiving),
                blocks_held=scheduler.pool.held,
                preemptions=scheduler.preemptions,
                steps=step_stats.steps,
                computed_tokens=int(step_stats.done.tokens),
                done=pb.StepWork(**step_stats.done._asdict()),
                largest_batch=step_stats.largest_batch,
                stalled=bool(step_stats.stalled_s),
                step_time=pb.StepTime(**dataclasses.asdict(step_time)),
                shares=self._shares(step_time),
                busy_s=step_stats.busy_s,
                receiving=len(scheduler.receiving),
                drafted_tokens=scheduler.drafted,
                accepted_tokens=scheduler.accepted,
                blocks_offloaded=scheduler.pool.offloaded,
                restored_blocks=scheduler.pool.restored,
            )
        load.MergeFrom(self.transfers())
        return load

    def report(self, *, snapshot: bool) -> pb.Report:
        with self._lock:
            stored, evicted = self._scheduler.pool.take_changes()
            if snapshot:
                stored, evicted = self._scheduler.pool.stored_keys(), []
        return pb.Report(load=self.load(), snapshot=snapshot, stored=stored, evicted=evicted)

    def _shares(self, step_time: StepTime) -> dict[str, pb.WorkerLoad]:
        shares = defaultdict[str, pb.WorkerLoad](pb.WorkerLoad)
        for request in self._listeners:
            share = shares[request.origin]
            if request.phase is not Phase.PREFILL:
                share.streams, share.context = (
                    share.streams + request.sampling.choices,
                    share.context + len(request.tokens),
                )
            share.backlog_s += backlog_s(request, step_time, self.limits)
        return shares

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
                if (events := scheduler.take_events()) or scheduler.pool.has_moves:
                    event_loop.call_soon_threadsafe(self._deliver, events)
                size = self.limits.block_size
                while not scheduler.pool.is_writable(block for chunk in chunks for block in chunk.written(size)):
                    if self._stopping:
                        return
                    self._lock.wait()
                if not chunks and not under_way:
                    deadline = scheduler.next_deadline
                    self._lock.wait(None if deadline is None else deadline - time.monotonic())
                    continue
            if chunks:
                if not under_way:
                    self.step_stats.began(chunks)
                under_way.append((chunks, self._runner.launch(chunks)))
                if len(under_way) < max(self.limits.stages, 1 + self._runner.runs_ahead):
                    continue
            chunks, collect = under_way.popleft()
            with self.step_turn():
                tokens = collect()
            with self._lock:
                scheduler.commit(chunks, tokens, time.monotonic())
                self.step_stats.ended(chunks)
                if under_way:
                    self.step_stats.began(under_way[0][0])
                at_a_prompt = any(chunk.start <= chunk.request.prompt_len for chunk in chunks)  # or just handed over
                event_loop.call_soon_threadsafe(self._deliver, scheduler.take_events(), at_a_prompt)

    def _deliver(self, events: Sequence[Event], report_soon: bool = True) -> None:
        """The blocks of an answer under way can wait for the heartbeat: no other prompt can have its text yet."""
        for event in events:
            if queue := self._listeners.get(event.request.parent or event.request):
                queue.put_nowait(event)
        self._progress.set()
        self._progress.clear()
        self._note_moves()
        if report_soon and self._scheduler.pool.has_changes:
            self.cache_changed.set()

    def _note_moves(self) -> None:
        if self._scheduler.pool.has_moves:
            self._moves_queued.set()
