"""One request's way through a simulated cluster: what the proxy's journey and the two services do with I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from pool_tuner.profiling.profile import Overheads
from pool_tuner.report.results import Outcome, Stages
from pool_tuner.simulation.block_hashes import ListedKeys
from pool_tuner.simulation.clock import Clock
from pool_tuner.simulation.worker import Worker
from pool_tuner.workloads.workload import Turn
from proxy.dispatch.dispatcher import REFUSALS
from proxy.routing.decision import RouteDecision, RouteRequest
from proxy.routing.router import Router
from serving_core.errors import QueueFull
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.request import Phase, Request, State
from serving_core.sampling import SamplingParams
from serving_core.scheduling.admission import check_queue
from serving_core.scheduling.outputs import Admitted, Event, Sampled

REFUSED = "429: the queue is full"


@dataclass
class SimContext:
    """What all trips share."""

    clock: Clock
    router: Router
    workers: dict[str, Worker]
    overheads: Overheads
    block_size: int
    held: Callable[[Sequence[BlockHash]], dict[str, int]] | None  # the index; None if no prompts share anything
    gaps_s: list[float] = field(default_factory=list)
    gap_counts: list[int] = field(default_factory=list)
    awaited: dict[RouteDecision, list[Callable[[], None]]] = field(
        default_factory=dict
    )  # prefills, and who waits for each
    ids: "count[int]" = field(default_factory=count)
    full_s: float = 0.0  # that requests waited, after their first token, for room on a decode worker

    def transfer(self, source: Worker, target: Worker, tokens: int) -> float:
        """When it would end, were all the bytes ready. Transfers to or from one worker take turns."""
        seconds = tokens * self.overheads.transfer_s
        for worker in (source, target):
            worker.link_free_at = max(worker.link_free_at, self.clock.now) + seconds
        return max(source.link_free_at, target.link_free_at)


class SimRequest:
    def __init__(self, site: SimContext, call: Turn, keys: ListedKeys, on_end: Callable[[Outcome], None]) -> None:
        self._site, self._clock, self._keys, self._on_end = site, site.clock, keys, on_end
        self._length, self._sampling = call.input_len, SamplingParams(call.output_len)
        self._sent_at = site.clock.now
        self._started_at: float | None = None
        self._first_at: float | None = None
        self._last_at = self._handoff_s = 0.0
        self._cached = self._length
        self._prompt: Request | None = None  # on the prefill worker, while it is open there
        self._crossed_at: float | None = None  # when the link could have carried all of the KV
        self._missing = 0  # tokens of KV that the decode worker lacks
        site.clock.after(site.overheads.request_s + self._length * site.overheads.prompt_token_s, self._dispatch)

    def _dispatch(self) -> None:
        site, refused_by = self._site, set[str]()
        keys = self._keys.full_block_hashes((), self._length) if site.held else []
        ask = RouteRequest(self._length, self._sampling.max_tokens, keys, site.block_size)
        while len(refused_by) < REFUSALS:
            held = site.held(keys) if site.held else {}
            if not (booking := site.router.route(ask, held, self._clock.now, refused_by)):
                break
            self._booking, self._decode = booking, site.workers[booking.decode]
            if request := self._open(self._decode, Phase.DECODE if booking.prefill else Phase.WHOLE, self._on_answer):
                self._answer = request
                if booking.after and booking.after.prefilling:
                    site.awaited.setdefault(booking.after, []).append(self._set_out)
                else:
                    self._set_out()
                return
            site.router.finished(booking, self._clock.now)
            refused_by.add(booking.decode)
            ask = replace(ask, decoders_are_full=True)
        self._on_end(Outcome(self._sent_at, self._clock.now - self._sent_at, REFUSED))

    def _open(self, worker: Worker, part: Phase, listener: Callable[..., None]) -> Request | None:
        try:
            check_queue(worker.listeners, worker.scheduler.config)
        except QueueFull:
            return None
        request = Request(str(next(self._site.ids)), [0] * self._length, self._sampling, self._keys, part)
        request.tpot_s = self._site.router.targets.tpot_s
        worker.listeners[request] = listener
        return request

    def _close(self, worker: Worker, request: Request) -> None:
        del worker.listeners[request]
        if request.state is not State.DONE:
            with worker.changing() as scheduler:
                scheduler.remove(request)

    def _set_out(self) -> None:
        if not self._booking.prefill:
            self._fetch_prefix(self._decode, self._answer)
            return
        self._prefill = self._site.workers[self._booking.prefill]
        if prompt := self._open(self._prefill, Phase.PREFILL, self._on_prompt):
            self._prompt = prompt
            self._clock.after(self._site.overheads.split_s, self._fetch_prefix, self._prefill, prompt)
        else:
            self._recompute()

    def _fetch_prefix(self, worker: Worker, request: Request) -> None:
        block_table, keys = BlockTable(), self._keys.full_block_hashes((), request.max_cache_hit_tokens)

        def add(fetched: range) -> None:
            with worker.changing() as scheduler:
                for index in fetched:
                    scheduler.pool.publish(block_table, index, keys[index])
                if request.phase is Phase.PREFILL:
                    scheduler.pool.mark_evict_first(block_table.blocks[fetched.start : fetched.stop])
                scheduler.pool.release(block_table)
                scheduler.add(request)

        if self._booking.source:
            source = self._site.workers[self._booking.source]
            with worker.changing() as scheduler:
                hits = scheduler.pool.acquire(block_table, keys, len(keys))
            if hits is not None and (blocks := _stored(source, keys[hits:])):
                ends_at = self._site.transfer(source, worker, blocks * self._site.block_size)
                self._clock.at(ends_at + self._site.overheads.handoff_s, add, range(hits, hits + blocks))
                return
        add(range(0))

    def _on_prompt(self, event: Event, at_s: float, steps: int, step_s: float) -> None:
        if isinstance(event, Admitted):
            if self._started_at is None:
                self._started_at, self._cached = at_s, event.hit_tokens
                if self._sampling.max_tokens > 1:
                    self._clock.at(at_s, self._reserve)
        elif isinstance(event, Sampled):
            self._on_token(event, at_s, steps, step_s)
            if self._crossed_at is not None:
                self._finish_transfer()
        else:  # the hold has expired
            self._clock.at(at_s, self._let_go)

    def _reserve(self) -> None:
        with self._decode.changing() as scheduler:
            scheduler.add(self._answer)

    def _on_answer(self, event: Event, at_s: float, steps: int, step_s: float) -> None:
        if isinstance(event, Sampled):
            self._on_token(event, at_s, steps, step_s)
        elif isinstance(event, Admitted) and self._answer.state is State.RECEIVING:
            self._clock.at(at_s, self._start_transfer, event.hit_tokens)
        elif self._started_at is None:
            self._started_at = at_s

    def _start_transfer(self, hit_tokens: int) -> None:
        site, length = self._site, self._length
        if self._first_at is not None:
            site.full_s += self._clock.now - self._first_at
        if self._prompt is None:  # the hold has expired, but the whole blocks may still be cached there
            length -= length % site.block_size
            keys = self._keys.full_block_hashes((), length)[hit_tokens // site.block_size :]
            if _stored(self._prefill, keys) < len(keys):
                self._recompute()
                return
        self._missing, self._received = length - hit_tokens, length
        self._crossed_at = site.transfer(self._prefill, self._decode, self._missing)
        if self._first_at is not None:
            self._finish_transfer()

    def _finish_transfer(self) -> None:
        """Blocks cross while the prompt is computed, but its last chunk's can only follow it."""
        assert self._first_at is not None and self._crossed_at is not None
        overheads, budget = self._site.overheads, self._prefill.scheduler.config.batch_tokens
        last_chunk = min(self._missing, (self._length - self._cached - 1) % budget + 1)
        ends_at = max(self._crossed_at, self._first_at + last_chunk * overheads.transfer_s)
        self._clock.at(ends_at + overheads.handoff_s, self._hand_over)

    def _hand_over(self) -> None:
        assert self._first_at is not None
        self._handoff_s = self._clock.now - self._first_at
        with self._decode.changing() as scheduler:
            scheduler.received(self._answer, [0], self._received)
        self._let_go()

    def _let_go(self) -> None:
        if prompt := self._prompt:
            self._prompt = None
            self._close(self._prefill, prompt)

    def _recompute(self) -> None:
        with self._decode.changing() as scheduler:
            scheduler.recompute(self._answer, [0] * (self._first_at is not None))

    def _on_token(self, event: Sampled, at_s: float, steps: int, step_s: float) -> None:
        site, first_at = self._site, at_s - (steps - 1) * step_s
        if self._first_at is None:
            self._first_at = first_at
            site.router.prefilled(self._booking, first_at)
            for waiter in site.awaited.pop(self._booking, ()):
                self._clock.at(first_at, waiter)
        else:
            site.gaps_s.append(first_at - self._last_at)
            site.gap_counts.append(1)
        if steps > 1:
            site.gaps_s.append(step_s)
            site.gap_counts.append(steps - 1)
        self._last_at = at_s
        if event.finish_reason:
            self._clock.at(at_s, self._end)

    def _end(self) -> None:
        sent_at, started_at, first_at, now = self._sent_at, self._started_at, self._first_at, self._clock.now
        assert started_at is not None and first_at is not None
        self._let_go()
        self._close(self._decode, self._answer)
        self._site.router.finished(self._booking, now)
        stages = Stages(started_at - sent_at, first_at - started_at, self._handoff_s, now - first_at - self._handoff_s)
        cached, split = min(self._cached, self._answer.cached_tokens), bool(self._booking.prefill)
        lengths = self._length, self._sampling.max_tokens, cached
        self._on_end(Outcome(sent_at, now - sent_at, "", first_at - sent_at, *lengths, stages, split))


def _stored(worker: Worker, keys: Sequence[BlockHash]) -> int:
    """How many leading keys a fetch would get. Like a fetch, it counts as a use of them."""
    with worker.changing() as scheduler:
        blocks = scheduler.pool.acquire(block_table := BlockTable(), keys) or 0
        scheduler.pool.release(block_table)
    return blocks
