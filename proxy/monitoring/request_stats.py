"""Keeps account of the requests that pass through this proxy: for metrics, logs, traces and the status page."""

import collections
import time
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self, get_args

from prometheus_client import Counter, Histogram

from proxy.errors import ApiError
from proxy.processing.events import Delta, RouteInfo
from proxy.processing.request import GenerationRequest
from serving_core.rpc import baton_pb2 as pb
from serving_core.slo import SLO
from serving_core.telemetry.request_metrics import SECONDS, RequestMetrics, RequestTimer
from serving_core.telemetry.tracing import Span

RequestOutcome = Literal["met", "missed", "refused", "failed", "cancelled"]  # the first two are of the latency targets

STAGES = ("proxy", "queue", "prefill", "handoff", "decode")
_KEPT_RECORDS = 500
_ROUTE_COUNTERS = {  # by the field of `RouteInfo` that each sums
    "transferred_tokens": "Prompt tokens whose KV was handed over.",
    "recomputed_tokens": "Tokens that were computed again, after a preemption, a failed hand-off or a move.",
    "migrations": "Moves of a request to another worker.",
}
_NOT_IN_SPANS = ("id", "ended_at", "stages_ms", "status")


@dataclass(frozen=True)
class RequestRecord:
    """One request that has ended. It has none of the request's text, but for the id."""

    id: str
    ended_at: float  # Unix time
    outcome: RequestOutcome
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    ttft_ms: float | None = None
    tpot_ms: float = 0.0
    # The stages of the prompt whose first token came last. It is empty if no token came.
    stages_ms: dict[str, float] = field(default_factory=dict)
    prefill_worker: str | None = None
    decode_worker: str | None = None
    migrations: int = 0
    room_ms: float = 0.0  # the part of the hand-off that went to waiting for room on the decode worker
    total_ms: float = 0.0
    status: int | None = None  # of the error that it ended in


@dataclass
class IntervalStats:
    """What has been served since `RequestStats.take_interval` was last called."""

    ttfts_s: list[float] = field(default_factory=list)
    itls_s: list[float] = field(default_factory=list)
    output_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


class ProxyMetrics(RequestMetrics):
    """vLLM's request metrics, and Baton's own beside them."""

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
            for name, meaning in _ROUTE_COUNTERS.items()
        }


class RequestStats:
    """The account of all requests. A `RequestObserver` adds each one to it."""

    def __init__(self, targets: SLO) -> None:
        self.targets = targets
        self.recent = collections.deque[RequestRecord](maxlen=_KEPT_RECORDS)
        # Those refused for any reason but load. They are kept apart, so that they cannot push the others out.
        self.rejected = collections.deque[RequestRecord](maxlen=_KEPT_RECORDS)
        self.statuses = collections.Counter({200: 0})
        self.interval = IntervalStats()
        self._metrics: ProxyMetrics | None = None

    def meters(self, model: str | None) -> ProxyMetrics | None:
        """The model's metrics. They start afresh for another model, and stay while there is none."""
        if model is not None and (self._metrics is None or self._metrics.labels["model_name"] != model):
            self._metrics = ProxyMetrics(model)
        return self._metrics

    def answered(self, span: Span, status: int) -> None:
        """Count a reply's status. A request that was refused before it had an observer gets its record here."""
        self.statuses[status] += 1
        if status < 400 or "outcome" in span.fields:
            return
        outcome: RequestOutcome = "failed" if status == 500 else "refused"
        records = self.recent if status in (429, 500) else self.rejected
        records.append(RequestRecord(span.request_id, time.time(), outcome, status=status))

    def take_interval(self) -> IntervalStats:
        interval = self.interval
        self.interval = IntervalStats()
        return interval


class _FirstToken(NamedTuple):
    prompt_index: int
    route: pb.Route
    at: float


class RequestObserver:
    """Observes one request's deltas. It is a context manager, which records how the request has ended."""

    def __init__(self, stats: RequestStats, request: GenerationRequest, span: Span, arrived_at: float) -> None:
        metrics = stats.meters(request.model.names[0])
        assert metrics
        self._stats = stats
        self._metrics = metrics
        self._span = span
        self._arrived_at = arrived_at
        self._n = request.n
        self._prompt_lens = [len(prompt.engine_request.prompt) for prompt in request.prompts]
        self._timer = RequestTimer(metrics, arrived_at)
        self._cached_tokens = 0
        self._slowest: _FirstToken | None = None  # of the prompt whose first token came last
        self._routes: dict[int, RouteInfo] = {}  # by prompt, as of its latest choice to end

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._publish(self._record("met" if self._met_targets() else "missed"))
        elif isinstance(error, ApiError):
            self._span.failure = error.code or str(error.status)
            self._publish(self._record("refused" if error.status == 429 else "failed", error.status))
        else:
            self._publish(self._record("cancelled"))

    def observe(self, delta: Delta) -> None:
        now = time.monotonic()
        interval = self._stats.interval
        interval.output_tokens += 1
        itl_s = self._timer.token(delta.choice, now)
        if itl_s is not None:
            interval.itls_s.append(itl_s)
        if delta.first_route is not None:
            self._observe_first_token(_FirstToken(delta.choice // self._n, delta.first_route, now))
        if delta.finish:
            prompt_index = delta.choice // self._n
            prompt_len = self._prompt_lens[prompt_index]
            route = delta.finish.route
            self._routes[prompt_index] = route
            self._timer.ended(delta.choice, delta.finish.finish_reason, prompt_len, route.queue_ms, route.prefill_ms)

    def _observe_first_token(self, first: _FirstToken) -> None:
        prompt_len = self._prompt_lens[first.prompt_index]
        cached = first.route.cached_tokens
        fetched = min(first.route.fetched_tokens, cached)
        self._slowest = first
        self._cached_tokens += cached

        self._metrics.prompt(prompt_len, cached)
        self._metrics.sources["computed"].inc(prompt_len - cached)
        self._metrics.sources["cached"].inc(cached - fetched)
        self._metrics.sources["fetched"].inc(fetched)

        interval = self._stats.interval
        interval.ttfts_s.append(first.at - self._arrived_at)
        interval.prompt_tokens += prompt_len
        interval.cached_tokens += cached

    def _met_targets(self) -> bool:
        assert self._slowest
        targets = self._stats.targets
        ttft_s = self._slowest.at - self._arrived_at
        return ttft_s <= targets.ttft_s and self._timer.worst_tpot_s <= targets.tpot_s

    def _record(self, outcome: RequestOutcome, status: int | None = None) -> RequestRecord:
        now = time.monotonic()
        record = RequestRecord(
            id=self._span.request_id,
            ended_at=time.time(),
            outcome=outcome,
            prompt_tokens=sum(self._prompt_lens),
            cached_tokens=self._cached_tokens,
            output_tokens=self._timer.tokens,
            tpot_ms=round(1e3 * self._timer.worst_tpot_s, 2),
            total_ms=round(1e3 * (now - self._arrived_at), 2),
            status=status,
        )
        first = self._slowest
        if first is None:
            return record
        route = self._routes.get(first.prompt_index)
        ttft_ms = 1e3 * (first.at - self._arrived_at)
        record = replace(
            record,
            ttft_ms=round(ttft_ms, 2),
            stages_ms=_stages_ms(ttft_ms, first, route, now),
            prefill_worker=first.route.prefill_worker or None,
        )
        if route is None:  # none of that prompt's choices has come to its end
            return record
        return replace(record, decode_worker=route.decode_worker, migrations=route.migrations, room_ms=route.room_ms)

    def _publish(self, record: RequestRecord) -> None:
        self._stats.recent.append(record)
        self._metrics.outcomes[record.outcome].inc()
        for stage, ms in record.stages_ms.items():
            self._metrics.stages[stage].observe(ms / 1e3)
        for name, counter in self._metrics.routes.items():
            counter.inc(sum(getattr(route, name) for route in self._routes.values()))

        for name, value in vars(record).items():
            if name not in _NOT_IN_SPANS and value is not None:
                self._span.fields[name] = value
        for stage, ms in record.stages_ms.items():
            self._span.fields[f"{stage}_ms"] = ms


def _stages_ms(ttft_ms: float, first: _FirstToken, route: RouteInfo | None, now: float) -> dict[str, float]:
    queue_ms = first.route.queue_ms
    prefill_ms = first.route.prefill_ms
    stages_ms = {
        "proxy": max(0.0, ttft_ms - queue_ms - prefill_ms),
        "queue": queue_ms,
        "prefill": prefill_ms,
        "handoff": route.handoff_ms if route else 0.0,
        "decode": route.decode_ms if route else 1e3 * (now - first.at),
    }
    return {stage: round(ms, 2) for stage, ms in stages_ms.items()}
