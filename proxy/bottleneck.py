"""Says in words what limits a running cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from proxy.ledger import Record
from proxy.router import Targets

Cause = Literal[
    "none",
    "no_workers",
    "prefill",
    "decode",
    "unified",
    "kv_memory",
    "kv_link",
    "prompt_length",
    "step_time",
    "proxy",
    "errors",
]

_FULL = 0.9  # of a pool's capacity, or of its KV blocks
_TOO_MANY = 0.1  # of the requests


@dataclass(frozen=True)
class Pool:
    workers: int  # that are ready
    running: int
    waiting: int
    kv_usage: float
    backlog_s: float  # of prompts, for its mean worker
    preemptions: int  # lately
    busy: float  # the share of the time spent in steps, lately. One stream is enough to make that 1.
    load: float | None  # the traffic over what it could take within the targets; unknown for unified workers
    step_s: float = 0.0  # of a lone stream


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    text: str


@dataclass(frozen=True)
class Lately:
    requests: Sequence[Record]
    refused: int = 0  # with a 429
    lost_pool: str | None = None  # which had workers, and now has none


def diagnose(pools: Mapping[str, Pool], lately: Lately, targets: Targets) -> Verdict:
    """`pools` has those with a ready worker."""
    if not pools:
        return Verdict("no_workers", "No worker is ready. `baton doctor` can say why.")
    if lately.lost_pool:
        return _short_of(lately.lost_pool, "none of its workers is ready, so the others serve whole requests")
    return (
        _from_queues(pools, targets)
        or _from_misses(pools, lately.requests, targets)
        or _from_the_unserved(lately, targets)
        or _from_loads(pools, lately.requests)
    )


def _first_of(pools: Mapping[str, Pool], *names: str) -> str:
    return next(name for name in names if name in pools)


def _from_queues(pools: Mapping[str, Pool], targets: Targets) -> Verdict | None:
    for name, pool in pools.items():
        if pool.preemptions or (pool.kv_usage > _FULL and pool.waiting):
            why = f"{name} workers hold {pool.kv_usage:.0%} of their blocks, {pool.waiting} requests wait, and "
            mend = f"Add {name} workers, or give them more memory."
            return Verdict("kv_memory", f"KV memory is the limit: {why}{pool.preemptions} were preempted. {mend}")
    pool = pools[name := _first_of(pools, "prefill", "unified", "decode")]
    if pool.waiting and pool.backlog_s > targets.ttft_s:
        return _short_of(name, f"each worker has {pool.backlog_s:.1f} s of prompts before it")
    return None


def _from_misses(pools: Mapping[str, Pool], recent: Sequence[Record], targets: Targets) -> Verdict | None:
    begun = [record for record in recent if record.ttft_ms is not None]
    late = [record for record in begun if (record.ttft_ms or 0) > 1e3 * targets.ttft_s]
    slow = [record for record in begun if record.tpot_ms > 1e3 * targets.gap_s]
    if len(slow) > max(len(late), _TOO_MANY * len(begun)):
        missing = f"{len(slow) / len(begun):.0%} of requests miss the TPOT target"
        name, room_ms = _first_of(pools, "decode", "unified", "prefill"), fmean(record.room_ms for record in slow)
        link_ms, much_ms = _mean(slow, "handoff") - room_ms, _mean(slow, "decode") / 4
        if room_ms > max(much_ms, link_ms):
            return _short_of(name, f"{missing}, after {room_ms:,.0f} ms of waiting for a seat or for KV blocks")
        if link_ms > much_ms:
            why = f"{missing}, after a {link_ms:,.0f} ms hand-off"
            return Verdict("kv_link", f"The KV link is the limit: {why}. `baton doctor` measures it.")
        if (step_s := pools[name].step_s) > targets.gap_s:
            return _too_slow("step_time", f"{missing}, as even a lone stream's step takes {1e3 * step_s:,.0f} ms")
        return _short_of(name, missing)
    if len(late) > _TOO_MANY * len(begun):
        missing = f"{len(late) / len(begun):.0%} of requests miss the TTFT target"
        proxy_ms, queue_ms, prefill_ms = (_mean(late, stage) for stage in ("proxy", "queue", "prefill"))
        if proxy_ms > queue_ms + prefill_ms:
            why = f"{missing}, after {proxy_ms:,.0f} ms in it"
            return Verdict("proxy", f"The proxy is the limit: {why}. Give it a core of its own, or run more.")
        if prefill_ms > 1e3 * targets.ttft_s:
            return _too_slow("prompt_length", f"{missing}, as computing the prompt alone takes {prefill_ms:,.0f} ms")
        name = _first_of(pools, "prefill", "unified", "decode")
        return _short_of(name, f"{missing}, after {queue_ms:,.0f} ms in a queue")
    return None


def _from_the_unserved(lately: Lately, targets: Targets) -> Verdict | None:
    total = len(lately.requests) + lately.refused
    failed = sum(record.outcome == "failed" for record in lately.requests)
    waited = [record for record in lately.requests if record.outcome == "cancelled" and record.ttft_ms is None]
    for count, what in (
        (lately.refused, "were refused with a 429. Raise --max-in-flight or --max-waiting, or add workers"),
        (failed, "failed. See the logs"),
        (sum(r.total_ms > 1e3 * targets.ttft_s for r in waited), "were given up before a first token. Add workers"),
    ):
        if count > _TOO_MANY * total:
            return Verdict("errors", f"{count / total:.0%} of requests {what}.")
    return None


def _from_loads(pools: Mapping[str, Pool], recent: Sequence[Record]) -> Verdict:
    loads = {name: pool.load for name, pool in pools.items() if pool.load is not None}
    if loads and loads[fullest := max(loads, key=loads.__getitem__)] > _FULL:
        return _short_of(fullest, f"the traffic is {loads[fullest]:.0%} of what it can take within the targets")
    if not recent and not any(pool.running or pool.waiting for pool in pools.values()):
        return Verdict("none", "Idle.")
    ended = [record.outcome == "met" for record in recent if record.outcome != "cancelled"]
    facts = [f"{fmean(ended):.0%} of requests meet the targets"] if ended else []
    facts += [f"{name} is at {load:.0%} of its capacity" for name, load in loads.items()]
    return Verdict("none", f"No bottleneck{': ' * bool(facts)}{', '.join(facts)}.")


def _too_slow(cause: Cause, why: str) -> Verdict:
    return Verdict(cause, f"One worker's speed is the limit: {why}. Faster workers would help, not more.")


def _short_of(pool: str, why: str) -> Verdict:
    causes: dict[str, Cause] = {"prefill": "prefill", "decode": "decode", "unified": "unified"}
    return Verdict(causes[pool], f"The {pool} pool is the limit: {why}. Add {pool} workers.")


def _mean(records: Sequence[Record], stage: str) -> float:
    return fmean(record.stages_ms[stage] for record in records)
