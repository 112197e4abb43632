"""Says what limits a running cluster, and how large its pools should be.

The two come from one calculation. The traffic gives each pool a size. Requests that suffered for lack of workers raise
it. The advice is then written from those sizes, so it says "Add workers" exactly where a pool is below its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import Literal

from proxy.monitoring.request_stats import RequestRecord
from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime
from serving_core.slo import SLO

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
Level = Literal["ok", "starting", "warning", "problem"]

_POOL_CAUSES: dict[str, Cause] = {"prefill": "prefill", "decode": "decode", "unified": "unified"}
_FULL = 0.9  # of a pool's capacity, or of its KV blocks
_TOO_MANY = 0.1  # of the requests
_FEWEST = 3  # requests. Fewer misses than this tell of those requests, and not of the cluster.


@dataclass(frozen=True)
class Pool:
    """The ready workers of one role."""

    workers: int
    fewest_workers: int  # that it has had lately
    running: int
    waiting: int
    kv_usage: float
    backlog_s: float  # of prompts, for its mean worker
    preemptions: int  # lately
    busy: float  # the share of the time spent in steps, lately. One stream is enough to make that 1.
    load: float | None  # the traffic over what it could take within the targets; unknown for unified workers
    step: StepTime  # of its mean worker
    batch_tokens: int


@dataclass(frozen=True)
class RecentRequests:
    """What has happened in the last seconds."""

    requests: Sequence[RequestRecord]
    lost_pool: str | None = None  # which has no worker, though the cluster needs one
    lost_workers: Sequence[str] = ()
    unusable_workers: Sequence[str] = ()  # that are registered, and get no requests
    starting: bool = False  # the first workers may still be loading


@dataclass(frozen=True)
class Verdict:
    """What limits the cluster, and what to do about it."""

    cause: Cause
    level: Level
    text: str
    recommended: dict[str, int]  # the sizes of the prefill and the decode pool
    add: list[str] = field(default_factory=list)  # the pools that the text says to add workers to
    requests: int = 0  # that the text's shares are of
    met: int = 0  # of those, within the targets


@dataclass(frozen=True)
class _Finding:
    cause: Cause
    text: str
    short_pool: str | None = None  # which was too small for these requests
    needs_speed: bool = False  # they would have missed the targets on an idle worker too


def diagnose(
    pools: Mapping[str, Pool], lately: RecentRequests, targets: SLO, for_traffic: Mapping[str, int]
) -> Verdict:
    """`pools` has those with a ready worker. `for_traffic` has the sizes that the amount of work calls for."""
    recommended = dict(for_traffic)
    if not pools and lately.starting:
        return Verdict("no_workers", "starting", "Starting: waiting for a worker to load the model.", recommended)
    if not pools:
        return Verdict("no_workers", "problem", "No worker is ready. Run baton doctor to see why.", recommended)
    if lately.lost_pool and lately.starting:
        text = f"Starting: waiting for a {lately.lost_pool} worker. Until then the others serve whole requests."
        return Verdict(_POOL_CAUSES[lately.lost_pool], "starting", text, recommended)

    evidence = _Evidence(pools, lately, targets)
    finding = evidence.find()
    sizes = recommended | _size_to_relieve(finding, pools, recommended)
    add = _pools_to_grow(sizes, pools, lately.lost_pool)
    if finding is None:
        finding = evidence.from_loads(add)
    elif finding.needs_speed and add:
        text = f"{_is_the_limit(add[0])}: the traffic is more than it can take. Also, {finding.text}"
        finding = _Finding(_POOL_CAUSES[add[0]], f"{text} The targets need faster workers too.")
    elif finding.needs_speed:
        text = f"One worker's speed is the limit: {finding.text} Faster workers would help, not more."
        finding = _Finding(finding.cause, text)

    recommended = {name: sizes[name] for name in recommended}
    troubles = _troubles(lately)
    sentences = [*troubles, finding.text, _advice(finding, add, recommended)]
    level: Level = "warning" if add or troubles else "ok"
    return Verdict(
        cause=finding.cause,
        level=level if finding.cause == "none" else "problem",
        text=" ".join(filter(None, sentences)),
        recommended=recommended,
        add=add,
        requests=len(evidence.counted),
        met=evidence.met,
    )


def _size_to_relieve(finding: _Finding | None, pools: Mapping[str, Pool], sizes: Mapping[str, int]) -> dict[str, int]:
    """One worker more than the requests found. Counting from the present size would add one for every one that came."""
    if finding is None or finding.short_pool is None:
        return {}
    name = finding.short_pool
    found = pools[name].fewest_workers if name in pools else 0
    return {name: max(sizes.get(name, 0), found + 1)}


def _pools_to_grow(sizes: Mapping[str, int], pools: Mapping[str, Pool], lost_pool: str | None) -> list[str]:
    def is_too_small(name: str) -> bool:
        if name in pools:
            return sizes[name] > pools[name].workers
        return name == lost_pool or sizes[name] > 1  # no size is below 1, even of a pool that the cluster does without

    return list(filter(is_too_small, sizes))


def _advice(finding: _Finding, add: Sequence[str], recommended: Mapping[str, int]) -> str:
    if not add:
        return "Workers have been added since." if finding.short_pool else ""
    wanted = [
        f"{name} workers ({recommended[name]} recommended)" if name in recommended else f"{name} workers"
        for name in add
    ]
    purpose = ", to leave room for bursts" if finding.cause == "none" else ""
    return f"Add {' and '.join(wanted)}{purpose}."


def _troubles(lately: RecentRequests) -> list[str]:
    sentences = []
    for workers, one, several in (
        (lately.lost_workers, "was lost", "were lost in the last few minutes"),
        (lately.unusable_workers, "gets no requests", "get no requests"),
    ):
        if workers:
            sentences.append(f"{len(workers)} workers {several}." if workers[1:] else f"Worker {workers[0]} {one}.")
    return sentences


def _is_the_limit(pool: str) -> str:
    return f"The {pool} pool is the limit"


def _short_of(pool: str, why: str) -> _Finding:
    return _Finding(_POOL_CAUSES[pool], f"{_is_the_limit(pool)}: {why}.", short_pool=pool)


class _Evidence:
    """Reads the pools' queues and the recent requests for the first sign of a limit."""

    def __init__(self, pools: Mapping[str, Pool], lately: RecentRequests, targets: SLO) -> None:
        self._pools = pools
        self._lost_pool = lately.lost_pool
        self._ttft_ms = 1e3 * targets.ttft_s
        self._tpot_ms = 1e3 * targets.tpot_s
        self._for_prompts = next(filter(pools.__contains__, ("prefill", "unified", "decode")), "")
        self._for_streams = next(filter(pools.__contains__, ("decode", "unified", "prefill")), "")
        self._most_at_once = _most_at_once(lately.requests)
        self.counted = [each for each in lately.requests if each.outcome != "cancelled" or self._is_late(each)]
        self.met = len(self._ended_as("met"))

    def find(self) -> _Finding | None:
        if self._lost_pool:
            return _short_of(self._lost_pool, "none of its workers is ready, so the others serve whole requests")
        return self._from_queues() or self._from_misses() or self._from_the_unserved()

    def from_loads(self, too_small: Sequence[str]) -> _Finding:
        """Where no request has suffered yet."""
        loads = {name: pool.load for name, pool in self._pools.items() if pool.load is not None}
        full = [name for name in too_small if loads.get(name, 0) > _FULL]
        if full:
            name = max(full, key=loads.__getitem__)
            return _short_of(name, f"the traffic is {loads[name]:.0%} of what it can take within the targets")
        if not self.counted and not any(pool.running or pool.waiting for pool in self._pools.values()):
            return _Finding("none", "Idle.")
        facts = [f"{self.met} of {len(self.counted)} recent requests met the targets"] if self.counted else []
        facts += [f"{name} is at {load:.0%} of its capacity" for name, load in loads.items()]
        return _Finding("none", f"No bottleneck: {', '.join(facts)}." if facts else "No bottleneck.")

    def _from_queues(self) -> _Finding | None:
        for name, pool in self._pools.items():
            is_full = pool.preemptions >= pool.workers or (pool.kv_usage > _FULL and pool.waiting)
            if is_full and self._is_shared(name):
                text = f"KV memory is the limit: {name} workers hold {pool.kv_usage:.0%} of their blocks, "
                text += f"{pool.waiting} requests wait, and {pool.preemptions} were preempted."
                return _Finding("kv_memory", f"{text} More memory for each would help.", short_pool=name)
        name = self._for_prompts
        pool = self._pools[name]
        if pool.waiting and 1e3 * pool.backlog_s > self._ttft_ms and pool.running + pool.waiting > pool.workers:
            return _short_of(name, f"each worker has {pool.backlog_s:.1f} s of prompts before it")
        return None

    def _from_misses(self) -> _Finding | None:
        missed = self._ended_as("missed")
        late = [record for record in missed if self._is_late(record)]
        slow = [record for record in missed if record.tpot_ms > self._tpot_ms]
        if len(slow) > len(late) and self._are_many(slow):
            return self._from_slow_streams(slow)
        return self._from_late_starts(late) if self._are_many(late) else None

    def _from_slow_streams(self, slow: Sequence[RequestRecord]) -> _Finding:
        missing = f"{self._share(slow)} miss the TPOT target"
        name = self._for_streams
        room_ms = fmean(record.room_ms for record in slow)
        link_ms = _mean(slow, "handoff") - room_ms
        much_ms = _mean(slow, "decode") / 4
        if room_ms > max(much_ms, link_ms) and self._is_shared(name):
            return _short_of(name, f"{missing}, after {room_ms:,.0f} ms of waiting for a seat or for KV blocks")
        if link_ms > much_ms:
            why = f"{missing}, after a {link_ms:,.0f} ms hand-off"
            return _Finding("kv_link", f"The KV link is the limit: {why}. Run baton doctor to measure it.")
        context = fmean(record.prompt_tokens for record in slow)
        alone_ms = 1e3 * self._pools[name].step.of(StepWork(tokens=1, decode_kv_tokens=context, sampled_tokens=1))
        if not self._is_shared(name):
            alone_ms = fmean(record.tpot_ms for record in slow)
        if alone_ms > self._tpot_ms:
            why = f"{missing}, as even a lone stream's step takes {alone_ms:,.0f} ms."
            return _Finding("step_time", why, needs_speed=True)
        return _short_of(name, missing)

    def _from_late_starts(self, late: Sequence[RequestRecord]) -> _Finding:
        missing = f"{self._share(late)} miss the TTFT target"
        proxy_ms, queue_ms, prefill_ms = (_mean(late, stage) for stage in ("proxy", "queue", "prefill"))
        if proxy_ms > queue_ms + prefill_ms:
            why = f"{missing}, after {proxy_ms:,.0f} ms in it"
            return _Finding("proxy", f"The proxy is the limit: {why}. Give it a core of its own, or run more.")
        if not self._is_shared(self._for_prompts):
            return _too_long(missing, queue_ms + prefill_ms)
        # A prompt that shares its steps with others takes longer than it would alone.
        alone_ms = min(prefill_ms, self._alone_ms(late))
        if alone_ms > self._ttft_ms:
            return _too_long(missing, alone_ms)
        waited = f"after {queue_ms:,.0f} ms in a queue and {prefill_ms:,.0f} ms of computing"
        return _short_of(self._for_prompts, f"{missing}, {waited}")

    def _from_the_unserved(self) -> _Finding | None:
        refused = self._ended_as("refused")
        if self._are_many(refused):
            text = f"{self._share(refused)} were refused with a 429, by --max-in-flight or --max-waiting."
            return _Finding("errors", text)
        failed = self._ended_as("failed")
        if len(failed) > _TOO_MANY * len(self.counted):
            return _Finding("errors", f"{self._share(failed)} failed. See the logs.")
        given_up = [record for record in self._ended_as("cancelled") if record.ttft_ms is None]
        if self._are_many(given_up):
            queued = self._is_shared(self._for_prompts) and self._alone_ms(given_up) <= self._ttft_ms
            text = f"{self._share(given_up)} were given up before a first token."
            return _Finding("errors", text, short_pool=self._for_prompts if queued else None)
        return None

    def _is_shared(self, name: str) -> bool:
        """Whether the pool has had more requests than workers. If not, one more worker would have stood idle."""
        pool = self._pools[name]
        return max(self._most_at_once, pool.running + pool.waiting) > pool.fewest_workers

    def _alone_ms(self, records: Sequence[RequestRecord]) -> float:
        """What their mean prompt would take on an idle worker."""
        pool = self._pools[self._for_prompts]
        times_s = (pool.step.of_prompt(each.cached_tokens, each.prompt_tokens, pool.batch_tokens) for each in records)
        return 1e3 * fmean(times_s)

    def _is_late(self, record: RequestRecord) -> bool:
        waited_ms = record.total_ms if record.ttft_ms is None else record.ttft_ms
        return waited_ms > self._ttft_ms

    def _ended_as(self, outcome: str) -> list[RequestRecord]:
        return [record for record in self.counted if record.outcome == outcome]

    def _are_many(self, records: Sequence[RequestRecord]) -> bool:
        return len(records) >= _FEWEST and len(records) > _TOO_MANY * len(self.counted)

    def _share(self, records: Sequence[RequestRecord]) -> str:
        return f"{len(records) / len(self.counted):.0%} of requests"


def _too_long(missing: str, alone_ms: float) -> _Finding:
    why = f"{missing}, as computing the prompt alone takes {alone_ms:,.0f} ms."
    return _Finding("prompt_length", why, needs_speed=True)


def _most_at_once(records: Sequence[RequestRecord]) -> int:
    arrivals = [(record.ended_at - record.total_ms / 1e3, 1) for record in records]
    departures = [(record.ended_at, -1) for record in records]
    return max(accumulate(change for _, change in sorted(arrivals + departures)), default=0)


def _mean(records: Sequence[RequestRecord], stage: str) -> float:
    return fmean(record.stages_ms[stage] for record in records)
