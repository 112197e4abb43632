"""The cluster's last few minutes, sampled from the ledger and the workers' reports."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from proxy.bottleneck import Lately, Pool, Verdict, diagnose
from proxy.cluster import Cluster
from proxy.ledger import Ledger
from proxy.rebalancer import Rebalancer

TICK_S = 2.0
_KEPT_S, _LATELY_S = 300, 30
_SHOWN = 50  # requests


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


class Pulse:
    def __init__(self, cluster: Cluster, ledger: Ledger, rebalancer: Rebalancer) -> None:
        self.history = deque[Point](maxlen=round(_KEPT_S / TICK_S))
        self.preemptions = 0  # since this proxy's start; a sum over the workers would fall when one leaves
        self._cluster, self._ledger, self._rebalancer = cluster, ledger, rebalancer
        self._counters = deque[tuple[float, dict[str, tuple[float, int]]]](maxlen=round(_LATELY_S / TICK_S))
        self._refusals = deque([0], maxlen=round(_LATELY_S / TICK_S))  # the count so far, at each tick
        self._ready_at: dict[str, float] = {}  # when each role last had a worker

    async def run(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(TICK_S)

    def sample(self) -> None:
        tally = self._ledger.take_tally()
        latencies, tokens = (*_quantiles(tally.ttfts_s), *_quantiles(tally.gaps_s)), tally.output_tokens
        self.history.append(Point(time.time(), *latencies, tokens, tally.prompt_tokens, tally.cached_tokens))
        self._refusals.append(self._ledger.statuses[429])
        self._ready_at |= {worker.role: time.time() for worker in self._cluster.ready()}
        loads = {name: entry.load for name, entry in self._cluster.mirror.workers.items()}
        before = self._counters[-1][1] if self._counters else {}
        self.preemptions += sum(max(0, loads[name].preemptions - before[name][1]) for name in before.keys() & loads)
        counters = {name: (load.busy_s, load.preemptions) for name, load in loads.items()}
        self._counters.append((time.monotonic(), counters))

    def pools(self) -> dict[str, Pool]:
        pools, ready = {}, [self._cluster.mirror.workers[worker.id] for worker in self._cluster.ready()]
        for role in ("prefill", "decode", "unified"):
            if loads := {entry.info.id: entry.load for entry in ready if entry.info.role == role}:
                changes = [self._change(name, load.busy_s, load.preemptions) for name, load in loads.items()]
                blocks = sum(entry.info.blocks_total for entry in ready if entry.info.role == role)
                need = self._rebalancer.needs.get(role)
                pools[role] = Pool(
                    workers=len(loads),
                    running=sum(load.running for load in loads.values()),
                    waiting=sum(load.waiting - load.receiving for load in loads.values()),
                    kv_usage=sum(load.blocks_held for load in loads.values()) / blocks,
                    backlog_s=fmean(sum(share.backlog_s for share in load.shares.values()) for load in loads.values()),
                    preemptions=sum(preemptions for _, preemptions in changes),
                    busy=fmean(busy for busy, _ in changes),
                    load=None if need is None else need / len(loads),
                    step_s=fmean(load.step_time.fixed_s + load.step_time.token_s for load in loads.values()),
                )
        return pools

    def verdict(self) -> Verdict:
        now, pools = time.time(), self.pools()
        requests = [record for record in self._ledger.recent if record.ended_at > now - _LATELY_S]
        had = {role for role, at in self._ready_at.items() if at > now - _KEPT_S} | {"decode"}  # prefill needs one
        lost = sorted((had & {"prefill", "decode"}) - pools.keys()) if "unified" not in pools else []
        requests = [record for record in requests if record.outcome != "refused"]  # they are counted by their status
        lately = Lately(requests, self._ledger.statuses[429] - self._refusals[0], lost[0] if lost else None)
        return diagnose(pools, lately, self._ledger.targets)

    def describe(self) -> dict[str, Any]:
        targets = self._ledger.targets
        return {
            "model": self._cluster.model_name,
            "now": time.time(),
            "tick_s": TICK_S,
            "targets": {"ttft_ms": 1e3 * targets.ttft_s, "tpot_ms": 1e3 * targets.gap_s},
            "pools": self.pools(),
            "history": list(self.history),
            "requests": list(self._ledger.recent)[: -_SHOWN - 1 : -1],
        }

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
