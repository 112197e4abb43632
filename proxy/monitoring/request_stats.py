"""Keeps account of the requests that pass through this proxy: for metrics, logs, traces and the status page."""

import collections
import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from prometheus_client import Counter, Histogram

from proxy.errors import ApiError
from proxy.processing.output_processor import FinishInfo, OutputDelta
from proxy.processing.request import GenerationRequest
from serving_core.rpc import baton_pb2 as pb
from serving_core.slo import SLO
from serving_core.telemetry.request_metrics import SECONDS, RequestMetrics, RequestTimer
from serving_core.telemetry.tracing import Span

RequestOutcome = Literal["met", "missed", "refused", "failed", "cancelled"]  # the first two are of the latency targets

STAGES = ("proxy", "queue", "prefill", "handoff", "decode")
_KEPT = 500
_ROUTE_COUNTS = {
    "transferred_tokens": "Prompt tokens whose KV was handed over.",
    "recomputed_tokens": "Tokens that were computed again, after a preemption, a failed hand-off or a move.",
    "migrations": "Moves of a request to another worker.",
}


@dataclass(frozen=True)
class RequestRecord:
    """It has no text of the request's, but for the id."""

    id: str
    ended_at: float  # Unix time
    outcome: RequestOutcome
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_ms: float | None
    tpot_ms: float
    stages_ms: dict[str, float]  # of the prompt whose first token came last; empty if none came
    prefill_worker: str | None
    decode_worker: str | None
    migrations: int
    room_ms: float = 0.0  # of the hand-off
    total_ms: float = 0.0
    status: int | None = None  # of the error that it ended in


@dataclass
class IntervalStats:
    """Since it was last taken."""

    ttfts_s: list[float]
    itls_s: list[float]
    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class ProxyMeters(RequestMetrics):
    def __init__(self, model: str) -> None:
        super().__init__(model, "0")  # to a gateway or a dashboard, the cluster is one engine

        def counters(name: str, meaning: str, label: str, values: tuple[str, ...]) -> dict[str, Counter]:
            family = Counter(name, meaning, ["model_name", label], registry=self.registry)
            return {value: family.labels(model, value) for value in values}

        stages = Histogram(
            "baton_stage_seconds", "Time by stage.", ["model_name", "stage"], registry=self.registry, buckets=SECONDS
        )
        self.stages = {stage: stages.labels(model, stage) for stage in STAGES}
        self.outcomes = counters("baton_requests", "Requests, by how they ended.", "outcome", get_args(RequestOutcome))
        self.sources = counters(
            "baton_prompt_tokens", "Prompt tokens, by their KV's source.", "source", ("computed", "cached", "fetched")
        )
        self.routes = {
            name: Counter(f"baton_{name}", meaning, ["model_name"], registry=self.registry).labels(model)
            for name, meaning in _ROUTE_COUNTS.items()
        }


class RequestStats:
    def __init__(self, targets: SLO) -> None:
        self.targets = targets
        self.recent = collections.deque[RequestRecord](maxlen=_KEPT)
        # Those refused for any reason but load. They are kept apart, so that they cannot push the others out.
        self.rejected = collections.deque[RequestRecord](maxlen=_KEPT)
        self.statuses = collections.Counter({200: 0})
        self._tally = IntervalStats([], [])
        self._meters: ProxyMeters | None = None

    def meters(self, model: str | None) -> ProxyMeters | None:
        """They start afresh for another model, and stay while there is none."""
        if model is not None and (self._meters is None or self._meters.labels["model_name"] != model):
            self._meters = ProxyMeters(model)
        return self._meters

    def answered(self, span: Span, status: int) -> None:
        """Count an answer's status. A request that was refused before `watch` saw it gets its record here."""
        self.statuses[status] += 1
        if status < 400 or "outcome" in span.fields:
            return
        record = RequestRecord(
            id=span.request_id,
            ended_at=time.time(),
            outcome="failed" if status == 500 else "refused",
            prompt_tokens=0,
            cached_tokens=0,
            output_tokens=0,
            ttft_ms=None,
            tpot_ms=0.0,
            stages_ms={},
            prefill_worker=None,
            decode_worker=None,
            migrations=0,
            status=status,
        )
        (self.recent if status in (429, 500) else self.rejected).append(record)

    def take_interval(self) -> IntervalStats:
        tally, self._tally = self._tally, IntervalStats([], [])
        return tally

    async def watch(
        self, order: GenerationRequest, pieces: AsyncGenerator[OutputDelta, None], span: Span, arrived_at: float
    ) -> AsyncGenerator[OutputDelta, None]:
        """The same pieces."""
        meters = self.meters(order.model.names[0])
        assert meters
        clock, openings, endings = (
            RequestTimer(meters, arrived_at),
            dict[int, tuple[pb.Route, float]](),
            dict[int, FinishInfo](),
        )
        outcome: RequestOutcome = "cancelled"
        status = None
        try:
            async with contextlib.aclosing(pieces):
                yield await anext(pieces)
                async for piece in pieces:
                    now, prompt = time.monotonic(), piece.index // order.n
                    self._tally.output_tokens += 1
                    if (tpot_s := clock.token(piece.index, now)) is not None:
                        self._tally.itls_s.append(tpot_s)
                    if piece.opening:
                        openings[prompt] = piece.opening, now
                        self._opened(
                            meters, len(order.prompts[prompt].engine_request.prompt), piece.opening, now - arrived_at
                        )
                    if ending := piece.ending:
                        endings[prompt], times_ms = ending, (ending.route["queue_ms"], ending.route["prefill_ms"])
                        clock.ended(
                            piece.index,
                            ending.finish_reason,
                            len(order.prompts[prompt].engine_request.prompt),
                            *times_ms,
                        )
                    yield piece
            in_time = max(at for _, at in openings.values()) - arrived_at <= self.targets.ttft_s
            outcome = "met" if in_time and clock.worst_tpot_s <= self.targets.tpot_s else "missed"
        except ApiError as error:
            outcome, span.failure = "refused" if error.status == 429 else "failed", error.code or str(error.status)
            status = error.status
            raise
        finally:
            record = _record(order, span.request_id, outcome, clock, openings, endings)
            self._close(meters, replace(record, status=status), endings, span)

    def _opened(self, meters: ProxyMeters, length: int, route: pb.Route, ttft_s: float) -> None:
        cached, fetched = route.cached_tokens, min(route.fetched_tokens, route.cached_tokens)
        meters.prompt(length, cached)
        for source, tokens in {"computed": length - cached, "cached": cached - fetched, "fetched": fetched}.items():
            meters.sources[source].inc(tokens)
        self._tally.ttfts_s.append(ttft_s)
        self._tally.prompt_tokens += length
        self._tally.cached_tokens += cached

    def _close(self, meters: ProxyMeters, record: RequestRecord, endings: dict[int, FinishInfo], span: Span) -> None:
        self.recent.append(record)
        meters.outcomes[record.outcome].inc()
        for stage, ms in record.stages_ms.items():
            meters.stages[stage].observe(ms / 1e3)
        for name, counter in meters.routes.items():
            counter.inc(sum(ending.route[name] for ending in endings.values()))
        told = vars(record) | {f"{stage}_ms": ms for stage, ms in record.stages_ms.items()}
        untold = ("id", "ended_at", "stages_ms", "status")
        span.fields |= {name: value for name, value in told.items() if name not in untold and value is not None}


def _record(
    order: GenerationRequest,
    request_id: str,
    outcome: RequestOutcome,
    clock: RequestTimer,
    openings: dict[int, tuple[pb.Route, float]],
    endings: dict[int, FinishInfo],
) -> RequestRecord:
    ttft_ms, stages_ms, told = None, dict[str, float](), dict[str, Any]()
    if openings:
        prompt, (first, first_at) = list(openings.items())[-1]
        ttft_ms, told = 1e3 * (first_at - clock.arrived_at), endings[prompt].route if prompt in endings else {}
        handoff_ms, before_ms = told.get("handoff_ms", 0.0), first.queue_ms + first.prefill_ms
        decode_ms = told.get("decode_ms", 1e3 * (time.monotonic() - first_at))
        times_ms = max(0.0, ttft_ms - before_ms), first.queue_ms, first.prefill_ms, handoff_ms, decode_ms
        stages_ms = {stage: round(ms, 2) for stage, ms in zip(STAGES, times_ms, strict=True)}
        told = {"prefill_worker": first.prefill_worker or None} | told
    return RequestRecord(
        request_id,
        time.time(),
        outcome,
        sum(len(ticket.engine_request.prompt) for ticket in order.prompts),
        sum(route.cached_tokens for route, _ in openings.values()),
        clock.tokens,
        ttft_ms and round(ttft_ms, 2),
        round(1e3 * clock.worst_tpot_s, 2),
        stages_ms,
        told.get("prefill_worker"),
        told.get("decode_worker"),
        told.get("migrations", 0),
        told.get("room_ms", 0.0),
        round(1e3 * (time.monotonic() - clock.arrived_at), 2),
    )
