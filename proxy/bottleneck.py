"""Says in words what limits a running cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from proxy.ledger import Record
from proxy.router import Targets

Cause = Literal["none", "no_workers", "prefill", "decode", "unified", "kv_memory", "kv_link", "prompt_length"]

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


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    text: str


def diagnose(pools: Mapping[str, Pool], recent: Sequence[Record], targets: Targets) -> Verdict:
    """`pools` has those with a ready worker."""
    if not pools:
        return Verdict("no_workers", "No worker is ready. `baton doctor` can say why.")
    done = [record for record in recent if record.outcome in ("met", "missed")]
    late = [record.stages_ms for record in done if (record.ttft_ms or 0) > 1e3 * targets.ttft_s]
    slow = [record.stages_ms for record in done if record.tpot_ms > 1e3 * targets.gap_s]
    computing = next(name for name in ("prefill", "unified", "decode") if name in pools)
    decoding = next(name for name in ("decode", "unified", "prefill") if name in pools)

    for name, pool in pools.items():
        if pool.preemptions or (pool.kv_usage > _FULL and pool.waiting):
            why = f"{name} workers hold {pool.kv_usage:.0%} of their blocks, {pool.waiting} requests wait, and "
            mend = f"Add {name} workers, or give them more memory."
            return Verdict("kv_memory", f"KV memory is the limit: {why}{pool.preemptions} were preempted. {mend}")
    if pools[computing].waiting and pools[computing].backlog_s > targets.ttft_s:
        return _short_of(computing, f"each worker has {pools[computing].backlog_s:.1f} s of prompts before it")
    if len(slow) > max(len(late), _TOO_MANY * len(done)):
        missing = f"{len(slow) / len(done):.0%} of requests miss the TPOT target"
        handoff_ms = _mean(slow, "handoff")
        if handoff_ms > _mean(slow, "decode") / 4 and not pools[decoding].waiting:
            mend = "`baton doctor` measures it."
            return Verdict(
                "kv_link", f"The KV link is the limit: {missing}, after a {handoff_ms:,.0f} ms hand-off. {mend}"
            )
        return _short_of(decoding, missing)
    if len(late) > _TOO_MANY * len(done):
        missing, prefill_ms = f"{len(late) / len(done):.0%} of requests miss the TTFT target", _mean(late, "prefill")
        if prefill_ms < 1e3 * targets.ttft_s:
            return _short_of(computing, f"{missing}, after {_mean(late, 'queue'):,.0f} ms in a queue")
        why = f"{missing}, as computing the prompt alone takes {prefill_ms:,.0f} ms"
        return Verdict("prompt_length", f"One worker's speed is the limit: {why}. Faster workers would help, not more.")
    loads = {name: pool.load for name, pool in pools.items() if pool.load is not None}
    if loads and loads[fullest := max(loads, key=loads.__getitem__)] > _FULL:
        return _short_of(fullest, f"the traffic is {loads[fullest]:.0%} of what it can take within the targets")
    if not recent and not any(pool.running or pool.waiting for pool in pools.values()):
        return Verdict("none", "Idle.")
    facts = [f"{sum(r.outcome == 'met' for r in done) / len(done):.0%} of requests meet the targets"] if done else []
    facts += [f"{name} is at {load:.0%} of its capacity" for name, load in loads.items()]
    return Verdict("none", f"No bottleneck{': ' * bool(facts)}{', '.join(facts)}.")


def _short_of(pool: str, why: str) -> Verdict:
    causes: dict[str, Cause] = {"prefill": "prefill", "decode": "decode", "unified": "unified"}
    return Verdict(causes[pool], f"The {pool} pool is the limit: {why}. Add {pool} workers.")


def _mean(stages: Sequence[Mapping[str, float]], stage: str) -> float:
    return fmean(each[stage] for each in stages)
