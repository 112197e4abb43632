"""Picks the workers for a request by predicted time, and books their load. It does no I/O, and is told the time.

For each worker it predicts the time to the first token: its backlog, then the prompt from what it has cached, or from
what it could fetch. The best pair of a prefill and a decode worker is then set against the best worker alone.
"""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from proxy.routing.cost_model import CALL_S, Array, LatencyEstimate, WorkerCosts, WorkerLoad, row_of
from proxy.routing.pending_prefixes import PendingPrefixes
from serving_core.kv.block_hash import BlockKey
from serving_core.slo import SLO

_CLOSE, _CLOSE_S = 1.25, 0.001  # predictions this near are not told apart
_HORIZON = 64  # decode steps that count against a worker, beside the time to the first token
_PROBE_AFTER = 16  # requests a worker. One that is passed over takes no steps, so a wrong estimate of it would stay.
_RECENT_S = 30.0  # the work that evens out among equals


@dataclass(frozen=True)
class RouteRequest:
    prompt_len: int
    max_tokens: int
    block_hashes: Sequence[BlockKey] = ()  # of the whole blocks that a cache could spare it
    block_size: int = 16
    streams: int = 1
    may_split: bool = True
    decoders_are_full: bool = False  # then it is refused, and not left to a prefill worker
    may_use_draining: bool = False  # the last resort of an answer under way


@dataclass(eq=False)
class RouteDecision:
    """A decision, and the load that is booked for it."""

    decode: str
    prefill: str | None
    source: str | None  # who has a longer prefix, for the worker that computes the prompt to fetch
    after: "RouteDecision | None" = field(repr=False)  # whose prefill makes that prefix
    ask: RouteRequest = field(repr=False)
    work_s: float
    due_at: float  # of its first token
    prefilling: bool = True
    finished: bool = False

    @property
    def prefill_on(self) -> str:
        return self.prefill or self.decode


class Router:
    def __init__(self, *, always_split: bool, targets: SLO | None = None) -> None:
        self._always_split, self.targets = always_split, targets or SLO()
        self._workers: dict[str, WorkerCosts] = {}
        self._own: dict[str, WorkerLoad] = {}  # where this proxy has any load
        self._prompts: dict[str, int] = {}  # how many make up that backlog
        self._promises = PendingPrefixes[RouteDecision]()
        self._index: dict[str, int] = {}
        self._recent, self._recent_at = np.zeros(0), 0.0  # prompt tokens, fading
        self._arranged = False

    @property
    def idle(self) -> bool:
        return not self._own

    def observe(self, worker: WorkerCosts) -> None:
        before, self._workers[worker.id] = self._workers.get(worker.id), worker
        self._arranged &= before is not None and (before.role, before.routable) == (worker.role, worker.routable)
        self._refresh(worker.id)

    def forget(self, worker_id: str) -> None:
        self._arranged &= self._workers.pop(worker_id, None) is None

    def route(
        self, ask: RouteRequest, held: Mapping[str, int], now: float, excluded: Collection[str] = ()
    ) -> RouteDecision | None:
        """`held`: how many leading keys each worker has. It books at once, so the next request of a burst sees this."""
        self._arrange()
        forecast = LatencyEstimate(self._table, ask.prompt_len, now)
        allowed = np.ones_like(self._routable) if ask.may_use_draining else self._routable.copy()
        allowed[[self._index[name] for name in excluded if name in self._index]] = False
        can_decode = allowed & (forecast.room >= ask.prompt_len + ask.max_tokens)
        if ask.decoders_are_full and (self._routable & ~self._is_prefill).any():
            can_decode &= ~self._is_prefill
        if not can_decode.any():
            return None

        keys = ask.block_hashes[: (ask.prompt_len - 1) // ask.block_size]  # the last token is always computed
        depths = np.minimum([held.get(name, 0) for name in self._ids], len(keys))
        most, promiser = self._promises.longest(keys, int(depths.max()), now)
        if promiser and promiser.prefill_on in self._index:
            depths[self._index[promiser.prefill_on]] = most
        else:
            most, promiser = int(depths.max()), None
        cached, longest = depths * ask.block_size, most * ask.block_size
        after = promiser if promiser and promiser.prefilling else None

        own_s, borrowed_s = forecast.prefill_s(cached), forecast.prefill_s(longest)
        alone_s = forecast.backlog_s + own_s
        wait_s = np.maximum(forecast.backlog_s, after.due_at - now if after else 0)
        fetched_s = wait_s + forecast.fetch_s(longest - cached) + borrowed_s
        # Computing beside the worker that is at it may be as quick, but takes a second worker's time. That counts too.
        fetches = (cached < longest) & (fetched_s < alone_s + (2 * (own_s - borrowed_s) if after else 0))
        ttft_s, start = np.where(fetches, fetched_s, alone_s), np.where(fetches, longest, cached)

        seed = zlib.crc32(keys[most] if most < len(keys) else b"%d %r" % (ask.prompt_len, now))
        can_prefill = allowed & self._is_prefill & (forecast.room > ask.prompt_len) & ask.may_split
        computer, decode = self._choose(ask, forecast, ttft_s, start, cached, can_prefill, can_decode, seed)

        source = self._ids[int(np.argmin(np.where(depths == most, forecast.backlog_s, np.inf)))]
        booking = RouteDecision(
            decode=self._ids[decode],
            prefill=None if computer == decode else self._ids[computer],
            source=source if fetches[computer] else None,
            after=after if fetches[computer] else None,
            ask=ask,
            work_s=float((borrowed_s if fetches[computer] else own_s)[computer]),
            due_at=now + float(ttft_s[computer]),
        )
        self._recent *= math.exp(min(0, self._recent_at - now) / _RECENT_S)
        self._recent[computer], self._recent_at = self._recent[computer] + ask.prompt_len - start[computer], now
        self._passed_over += 1
        self._passed_over[[computer, decode]] = 0
        self._promises.make(booking, ask.block_hashes[most:])
        self._book(booking, now)
        return booking

    def can_route(self, ask: RouteRequest, excluded: Collection[str] = ()) -> bool:
        """Whether a worker that is not draining is large enough for it."""
        tokens = ask.prompt_len + ask.max_tokens
        return any(each.routable and each.room >= tokens and each.id not in excluded for each in self._workers.values())

    def prefilled(self, booking: RouteDecision, now: float) -> None:
        """The first token has come. Safe to call twice."""
        if booking.prefilling:
            self._promises.keep(booking, now)
            self._end_prefill(booking, now)

    def finished(self, booking: RouteDecision, now: float) -> None:
        """Call it for each booking, however the request ended. It is safe to call twice."""
        if booking.finished:
            return
        booking.finished = True
        if booking.prefilling:
            self._promises.drop(booking)
            self._end_prefill(booking, now)
        own = self._own[booking.decode]
        own.streams, own.context = own.streams - booking.ask.streams, own.context - _context(booking.ask)
        self._refresh(booking.decode)

    def _choose(
        self,
        ask: RouteRequest,
        forecast: LatencyEstimate,
        ttft_s: Array,
        start: Array,
        cached: Array,
        can_prefill: Array,
        can_decode: Array,
        seed: int,
    ) -> tuple[int, int]:
        """The worker that computes the prompt, and the one that decodes."""
        targets, step_s, tpot_s = self.targets, forecast.decode_step_s(ask.streams), forecast.tpot_s(start)
        decode_s = step_s * min(ask.max_tokens - 1, _HORIZON)
        # 1 where both targets are met. Otherwise the factor by which the worse of the two is missed.
        miss = np.maximum(np.maximum(tpot_s / targets.tpot_s, ttft_s / targets.ttft_s), 1)
        harmless = tpot_s <= targets.tpot_s
        idle = (forecast.streams == 0) & (forecast.backlog_s == 0)
        neglected = idle & (self._passed_over > _PROBE_AFTER * len(self._ids))

        def best(among: Array, cost_s: Array, *preferences: Array) -> int:
            for preferred in preferences:
                among = among & preferred if (among & preferred).any() else among
            if (forgotten := among & neglected).any():
                return int(np.argmax(forgotten))
            among = among & (cost_s <= cost_s[among].min() * _CLOSE + _CLOSE_S)
            among &= cached == cached[among].max()
            among &= forecast.streams == forecast.streams[among].min()
            among &= self._recent <= self._recent[among].min() * _CLOSE + ask.prompt_len
            # Not a draw: another proxy that gets the same new prefix should pick the same worker.
            return int(np.argmax(np.where(among, (self._hashes ^ seed >> 1) * 2654435761 % 2**32, -1)))

        # With no other left, a prefill worker decodes. So does an idle one, if every other is too slow.
        decoders, splitting = can_decode & ~self._is_prefill, self._always_split and can_prefill.any()
        on_time = step_s <= targets.tpot_s
        spare = can_decode & self._is_prefill & on_time & (forecast.backlog_s == 0)
        if not decoders.any() or (not self._always_split and not (decoders & on_time).any() and spare.any()):
            return (alone := best(can_decode & self._is_prefill, ttft_s + decode_s, spare)), alone
        alone = best(decoders, (ttft_s + decode_s) * miss, harmless & (miss == 1), on_time)
        receivers = decoders & self._is_decode
        if not (can_prefill.any() and (splitting or receivers.any())):
            return alone, alone

        prefill = best(can_prefill, ttft_s * miss, miss == 1)
        transfer_s = forecast.fetch_s(ask.prompt_len - cached) + forecast.backlog_s
        decode = best(decoders, transfer_s + decode_s, receivers, on_time)
        if splitting:
            return prefill, decode
        # Like workers' fitted models differ by chance, so none is trusted to compute the same tokens faster.
        alone_s = max(ttft_s[alone], forecast.prefill_s(start[alone])[prefill])
        # Blocks cross while the prompt is computed, so only a transfer that is slower than that adds any time.
        late_s = max(0, forecast.fetch_s(ask.prompt_len - cached)[decode] - CALL_S - ttft_s[prefill])
        pair_s, margin_s = ttft_s[prefill] + 2 * CALL_S + late_s, (_CLOSE - 1) * alone_s + 2 * CALL_S + _CLOSE_S
        short_tail = forecast.is_one_step(start)[alone] and cached[alone] >= 2 * (ask.prompt_len - cached[alone])
        if not harmless[alone]:
            stays = _CLOSE * max(miss[alone], alone_s / targets.ttft_s) < miss[prefill]
        elif short_tail or not self._is_decode[alone]:  # it stays unless a split is clearly quicker
            stays = alone_s + decode_s[alone] < pair_s + decode_s[decode] + margin_s
        else:
            stays = alone_s + margin_s < pair_s
        return (alone, alone) if stays else (prefill, decode)

    def _book(self, booking: RouteDecision, now: float) -> None:
        computing, decoding = (
            self._own.setdefault(name, WorkerLoad()) for name in (booking.prefill_on, booking.decode)
        )
        if booking.prefill_on not in self._prompts:
            computing.as_of = now
        self._prompts[booking.prefill_on] = self._prompts.get(booking.prefill_on, 0) + 1
        computing.backlog_s += booking.work_s
        decoding.streams, decoding.context = (
            decoding.streams + booking.ask.streams,
            decoding.context + _context(booking.ask),
        )
        for name in {booking.prefill_on, booking.decode}:
            self._refresh(name)

    def _end_prefill(self, booking: RouteDecision, now: float) -> None:
        own, booking.prefilling, booking.after = self._own[booking.prefill_on], False, None
        own.backlog_s, own.as_of = max(0.0, own.backlog_s - booking.work_s), now
        self._prompts[booking.prefill_on] -= 1
        if not self._prompts[booking.prefill_on]:
            del self._prompts[booking.prefill_on]
            own.backlog_s = 0.0
        self._refresh(booking.prefill_on)

    def _refresh(self, name: str) -> None:
        own = self._own.get(name) or WorkerLoad()
        if not own.streams and name not in self._prompts:
            self._own.pop(name, None)
        if self._arranged and name in self._index:
            self._table[self._index[name]] = row_of(self._workers[name], own)

    def _arrange(self) -> None:
        """Lay the table out again, after a worker has come, gone or changed its role."""
        if self._arranged:
            return
        workers, recent = list(self._workers.values()), {name: self._recent[at] for name, at in self._index.items()}
        self._ids, self._index = list(self._workers), {name: at for at, name in enumerate(self._workers)}
        rows = [row_of(worker, self._own.get(worker.id) or WorkerLoad()) for worker in workers]
        self._table = np.array(rows, float, order="F").reshape(
            len(rows), len(row_of(WorkerCosts("", ""), WorkerLoad()))
        )
        self._passed_over = np.zeros(len(workers), int)
        self._routable = np.array([worker.routable for worker in workers], bool)
        self._is_prefill, self._is_decode = (
            np.array([w.role == role for w in workers], bool) for role in ("prefill", "decode")
        )
        self._hashes = np.array([zlib.crc32(name.encode()) >> 1 for name in self._ids], np.int64)
        self._recent, self._arranged = np.array([recent.get(name, 0.0) for name in self._ids], float), True


def _context(ask: RouteRequest) -> int:
    """The mean over its answer, supposing a usual length where `max_tokens` is only the room that is left."""
    return ask.prompt_len + ask.streams * min(ask.max_tokens, 512) // 2
