"""The cluster's last few minutes, sampled from the ledger and the workers' reports."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any

import numpy as np

from proxy.monitoring.bottleneck import Pool, RecentRequests, Verdict, diagnose
from proxy.monitoring.request_stats import RequestStats
from proxy.periodic import repeat
from proxy.routing.rebalancer import Rebalancer
from proxy.routing.workers import Cluster
from serving_core.cost_model.step_time import StepTime
from serving_core.directory.mirror import Entry

TICK_S = 2.0
_KEPT_S, _LATELY_S = 300, 30
_SHOWN = 50  # requests
_START_S = 600  # that the first workers may take to load, before their absence is a fault
_FAULTS = ("mismatched", "unreachable", "stalled")
_ROLES = ("prefill", "decode", "unified")


@dataclass(frozen=True)
class Point:
    """Of one tick. A latency is None where there was nothing to time."""

    at: float  # Unix time
    ttft_p50_ms: float | None
    ttft_p95_ms: float | None
    itl_p50_ms: float | None
    itl_p95_ms: float | None
    output_tokens: int
    prompt_tokens: int
    cached_tokens: int


class MetricsHistory:
    """Keeps what the status page, `baton status` and the metrics say of the recent past."""

    def __init__(self, cluster: Cluster, request_stats: RequestStats, rebalancer: Rebalancer) -> None:
        self.history = deque[Point](maxlen=round(_KEPT_S / TICK_S))
        self.preemptions = 0  # since this proxy's start; a sum over the workers would fall when one leaves
        self._cluster = cluster
        self._request_stats = request_stats
        self._rebalancer = rebalancer
        self._counters = deque[tuple[float, dict[str, tuple[float, int]]]](maxlen=round(_LATELY_S / TICK_S))
        self._sizes = deque[Counter[str]](maxlen=round(_LATELY_S / TICK_S))  # ready workers by role, at each tick
        self._ready_at: dict[str, float] = {}  # when each role last had a worker
        self._started_at = time.monotonic()

    async def run(self) -> None:
        """Until cancelled."""
        await repeat("Sampling for the status page", self.sample, TICK_S)

    async def sample(self) -> None:
        sizes = Counter(worker.role for worker in self._cluster.ready())
        self._sizes.append(sizes)
        self._ready_at |= dict.fromkeys(sizes, time.time())

        loads = {name: entry.load for name, entry in self._cluster.mirror.workers.items()}
        before = self._counters[-1][1] if self._counters else {}
        self.preemptions += sum(max(0, loads[name].preemptions - before[name][1]) for name in before.keys() & loads)
        counters = {name: (load.busy_s, load.preemptions) for name, load in loads.items()}
        self._counters.append((time.monotonic(), counters))

        tally = self._request_stats.take_interval()
        latencies = (*_quantiles(tally.ttfts_s), *_quantiles(tally.itls_s))
        tokens = (tally.output_tokens, tally.prompt_tokens, tally.cached_tokens)
        self.history.append(Point(time.time(), *latencies, *tokens))

    def pools(self) -> dict[str, Pool]:
        ready = [self._cluster.mirror.workers[worker.id] for worker in self._cluster.ready()]
        by_role = {role: [entry for entry in ready if entry.info.role == role] for role in _ROLES}
        return {role: self._pool(role, entries) for role, entries in by_role.items() if entries}

    def verdict(self) -> Verdict:
        now = time.time()
        pools = self.pools()
        lately = RecentRequests(
            requests=[record for record in self._request_stats.recent if record.ended_at > now - _LATELY_S],
            lost_pool=self._lost_pool(pools, now),
            lost_workers=self._lost_workers(now),
            unusable_workers=self._unusable_workers(),
            starting=self._is_starting(),
        )
        return diagnose(pools, lately, self._request_stats.targets, self._rebalancer.recommended)

    def describe(self) -> dict[str, Any]:
        targets = self._request_stats.targets
        records = [*self._request_stats.recent, *self._request_stats.rejected]
        return {
            "model": self._cluster.model_name,
            "now": time.time(),
            "tick_s": TICK_S,
            "targets": {"ttft_ms": 1e3 * targets.ttft_s, "tpot_ms": 1e3 * targets.tpot_s},
            "pools": self.pools(),
            "history": list(self.history),
            "requests": heapq.nlargest(_SHOWN, records, key=lambda record: record.ended_at),
        }

    def _pool(self, role: str, entries: Sequence[Entry]) -> Pool:
        loads = [entry.load for entry in entries]
        changes = [self._change(entry.info.id, entry.load.busy_s, entry.load.preemptions) for entry in entries]
        steps = [astuple(self._cluster.costs_of(entry).step) for entry in entries]
        need = self._rebalancer.needs.get(role)
        return Pool(
            workers=len(entries),
            fewest_workers=min([len(entries), *(sizes[role] for sizes in self._sizes if sizes[role])]),
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting - load.receiving for load in loads),
            kv_usage=sum(load.blocks_held for load in loads) / sum(entry.info.blocks_total for entry in entries),
            backlog_s=fmean(sum(share.backlog_s for share in load.shares.values()) for load in loads),
            preemptions=sum(preemptions for _, preemptions in changes),
            busy=fmean(busy for busy, _ in changes),
            load=None if need is None else need / len(entries),
            step=StepTime(*map(fmean, zip(*steps, strict=True))),
            batch_tokens=max(entry.info.batch_tokens for entry in entries),
        )

    def _lost_pool(self, pools: Collection[str], now: float) -> str | None:
        if "unified" in pools:
            return None
        if "decode" not in pools:
            return "decode"
        had_prefill = self._ready_at.get("prefill", 0) > now - _KEPT_S
        return "prefill" if had_prefill and "prefill" not in pools else None

    def _lost_workers(self, now: float) -> list[str]:
        events = [event for event in self._cluster.events.recent() if event.time > now - _KEPT_S]
        lost = {event.worker for event in events if event.kind == "lost" and event.worker}
        return sorted(lost - self._cluster.mirror.workers.keys())

    def _unusable_workers(self) -> list[str]:
        workers = self._cluster.mirror.workers
        return [name for name, entry in workers.items() if self._cluster.state(entry) in _FAULTS]

    def _is_starting(self) -> bool:
        """Until a worker that decodes has been ready, unless one is in trouble or they take too long."""
        if self._ready_at.keys() - {"prefill"} or time.monotonic() > self._started_at + _START_S:
            return False
        return not self._unusable_workers()

    def _change(self, worker: str, busy_s: float, preemptions: int) -> tuple[float, int]:
        """Its share of busy time and its preemptions, since the oldest sample that has it."""
        for at, counters in self._counters:
            if worker in counters:
                share = (busy_s - counters[worker][0]) / max(TICK_S, time.monotonic() - at)
                return min(1.0, max(0.0, share)), max(0, preemptions - counters[worker][1])
        return 0.0, 0


def _quantiles(seconds: Sequence[float]) -> tuple[float | None, float | None]:
    if not seconds:
        return None, None
    median, tail = np.percentile(seconds, (50, 95))
    return round(1e3 * float(median), 2), round(1e3 * float(tail), 2)
