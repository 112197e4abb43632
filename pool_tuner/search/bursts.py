"""The limit that a long workload's busy spells set, which a simulation of a short sample cannot see.

The workload is cut into stretches. Each has its own ceiling, and what comes above that is carried over as a backlog.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import mode

from pool_tuner.report.results import ATTAINMENT
from pool_tuner.search.throughput_bound import ThroughputBound
from pool_tuner.workloads.workload import Workload
from serving_core.cost_model.capacity import StepWork, largest_satisfying

_MOST_STRETCHES, _LEAST_VISITS = 64, 100  # in a workload; in a stretch
# The backlog at which gaps pass their target, as a share of a stream's life. Fitted to whole runs of the Azure trace.
_SLACK = {"decode": 1 / 5, "unified": 1 / 16}
_LATE = (1 - ATTAINMENT) / 2  # of the stretches may be. The rest of the allowance is for bursts within them.


@dataclass(frozen=True)
class Window:
    requests: int
    seconds: float  # at a mean rate of one request a second
    request: StepWork  # the mean one


def windows_of(whole: Workload) -> list[Window]:
    sessions, works, stretches = whole.at_rate(1).sessions, whole.works(), []
    count = min(_MOST_STRETCHES, len(sessions) // _LEAST_VISITS) if whole.rate else 0
    for start, end in pairwise(len(sessions) * part // max(1, count) for part in range(count + 1)):
        requests = replace(whole, sessions=sessions[start:end]).requests
        total = functools.reduce(StepWork.plus, islice(works, requests))
        seconds = sessions[min(end, len(sessions) - 1)].at_s - sessions[start].at_s
        stretches.append(Window(requests, seconds, total.times(1 / requests)))
    return stretches


def highest_mean_rate(
    stretches: Sequence[Window], ceiling_for: Callable[[StepWork], ThroughputBound], ttft_s: float
) -> tuple[float, str]:
    """And the pool that falls behind most often beyond it."""
    ceilings = [ceiling_for(stretch.request) for stretch in stretches]

    def behind(rate: float) -> list[str]:
        backlog_s, cause, late = 0.0, "", []
        for stretch, ceiling in zip(stretches, ceilings, strict=True):
            if not ceiling.rate:
                late.append(ceiling.pool)
                continue
            excess_s = stretch.requests / ceiling.rate - stretch.seconds / rate
            backlog_s, cause = max(0.0, backlog_s + excess_s), ceiling.pool if excess_s > 0 else cause
            if backlog_s > (_SLACK.get(ceiling.pool, 0) * stretch.request.sampled_tokens * ceiling.step_s or ttft_s):
                late.append(cause)
        return late

    rate = largest_satisfying(lambda rate: len(behind(rate)) <= _LATE * len(stretches))
    return rate, mode(behind(1.01 * rate + 1e-9) or [""])
