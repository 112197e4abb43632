"""Says what limits a running cluster, and how large its pools should be.

The two come from one calculation. The traffic gives each pool a size. Requests that suffered for lack of workers raise
it. The advice is then written from those sizes, so it says "Add workers" exactly where a pool is below its size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from proxy.monitoring.evidence import POOL_CAUSES, Cause, Evidence, Finding, pool_is_the_limit
from proxy.monitoring.observations import Pool, RecentRequests
from serving_core.slo import SLO

Level = Literal["ok", "starting", "warning", "problem"]


@dataclass(frozen=True)
class Verdict:
    """What limits the cluster, and what to do about it."""

    cause: Cause
    level: Level
    text: str
    recommended: dict[str, int]  # the sizes of the prefill and the decode pool
    add: list[str] = field(default_factory=list)  # the pools that the text says to add workers to
    requests: int = 0  # the number that the text's percentages are of
    met: int = 0  # how many of those met the targets


def diagnose(
    pools: Mapping[str, Pool], recent: RecentRequests, targets: SLO, sizes_for_traffic: Mapping[str, int]
) -> Verdict:
    """`pools` has those with a ready worker. `sizes_for_traffic` has the sizes that the amount of work calls for."""
    not_ready = _verdict_if_not_ready(pools, recent, dict(sizes_for_traffic))
    if not_ready:
        return not_ready

    evidence = Evidence(pools, recent, targets)
    finding = evidence.find()
    sizes = _raise_short_pool(sizes_for_traffic, finding, pools)
    pools_to_grow = [name for name, size in sizes.items() if _is_below(name, size, pools, recent.lost_pool)]
    if finding is None:
        finding = evidence.from_loads(pools_to_grow)
    elif finding.needs_speed:
        finding = _explain_need_for_speed(finding, pools_to_grow)

    recommended = {name: sizes[name] for name in sizes_for_traffic}
    worker_faults = _describe_worker_faults(recent)
    sentences = [*worker_faults, finding.text, _advice(finding, pools_to_grow, recommended)]
    return Verdict(
        cause=finding.cause,
        level=_level(finding, has_warning=bool(pools_to_grow or worker_faults)),
        text=" ".join(sentence for sentence in sentences if sentence),
        recommended=recommended,
        add=pools_to_grow,
        requests=evidence.num_counted,
        met=evidence.num_met,
    )


def _verdict_if_not_ready(pools: Mapping[str, Pool], recent: RecentRequests, sizes: dict[str, int]) -> Verdict | None:
    if not pools and recent.starting:
        return Verdict("no_workers", "starting", "Starting: waiting for a worker to load the model.", sizes)
    if not pools:
        return Verdict("no_workers", "problem", "No worker is ready. Run baton doctor to see why.", sizes)
    if recent.lost_pool and recent.starting:
        text = f"Starting: waiting for a {recent.lost_pool} worker. Until then the others serve whole requests."
        return Verdict(POOL_CAUSES[recent.lost_pool], "starting", text, sizes)
    return None


def _raise_short_pool(sizes: Mapping[str, int], finding: Finding | None, pools: Mapping[str, Pool]) -> dict[str, int]:
    """A pool that was too small needs one worker more than it had when the requests suffered.

    Counting from its present size would ask for another worker each time that one came.
    """
    raised = dict(sizes)
    if finding and finding.short_pool:
        name = finding.short_pool
        workers_then = pools[name].fewest_workers if name in pools else 0
        raised[name] = max(sizes.get(name, 0), workers_then + 1)
    return raised


def _is_below(name: str, size: int, pools: Mapping[str, Pool], lost_pool: str | None) -> bool:
    if name in pools:
        return size > pools[name].workers
    return name == lost_pool or size > 1  # no size is below 1, even of a pool that the cluster does without


def _explain_need_for_speed(finding: Finding, pools_to_grow: Sequence[str]) -> Finding:
    if not pools_to_grow:
        text = f"One worker's speed is the limit: {finding.text} Faster workers would help, not more."
        return Finding(finding.cause, text)
    overload = pool_is_the_limit(pools_to_grow[0], "the traffic is more than it can take")
    return Finding(overload.cause, f"{overload.text} Also, {finding.text} The targets need faster workers too.")


def _level(finding: Finding, *, has_warning: bool) -> Level:
    if finding.cause != "none":
        return "problem"
    return "warning" if has_warning else "ok"


def _advice(finding: Finding, pools_to_grow: Sequence[str], recommended: Mapping[str, int]) -> str:
    if not pools_to_grow:
        return "Workers have been added since." if finding.short_pool else ""
    wanted = []
    for name in pools_to_grow:
        size = f" ({recommended[name]} recommended)" if name in recommended else ""
        wanted.append(f"{name} workers{size}")
    purpose = ", to leave room for bursts" if finding.cause == "none" else ""
    return f"Add {' and '.join(wanted)}{purpose}."


def _describe_worker_faults(recent: RecentRequests) -> list[str]:
    sentences = []
    lost = recent.lost_workers
    if len(lost) == 1:
        sentences.append(f"Worker {lost[0]} was lost.")
    elif lost:
        sentences.append(f"{len(lost)} workers were lost in the last few minutes.")
    unusable = recent.unusable_workers
    if len(unusable) == 1:
        sentences.append(f"Worker {unusable[0]} gets no requests.")
    elif unusable:
        sentences.append(f"{len(unusable)} workers get no requests.")
    return sentences
