"""The limit that a long workload's busy spells set, which a simulation of a short sample cannot see.

The workload is cut into stretches. Each has its own ceiling, and what comes above that is carried over as a backlog.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from pool_tuner.results import ATTAINMENT
from pool_tuner.tuning.ceiling import Ceiling
from pool_tuner.workload import Workload
from serving_core.pool_sizing import Mix, highest

_MOST_STRETCHES, _LEAST_VISITS = 64, 100  # in a workload; in a stretch
# The backlog at which gaps pass their target, as a share of a stream's life. Fitted to whole runs of the Azure trace.
_SLACK = {"decode": 1 / 5, "unified": 1 / 16}
_LATE = (1 - ATTAINMENT) / 2  # of the stretches may be. The rest of the allowance is for bursts within them.


@dataclass(frozen=True)
class Stretch:
    requests: int
    seconds: float  # at a mean rate of one request a second
    request: Mix  # the mean one


def stretches_of(whole: Workload) -> list[Stretch]:
    visits, works, stretches = whole.at_rate(1).visits, whole.works(), []
    count = min(_MOST_STRETCHES, len(visits) // _LEAST_VISITS) if whole.rate else 0
    for start, end in pairwise(len(visits) * part // max(1, count) for part in range(count + 1)):
        requests = replace(whole, visits=visits[start:end]).requests
        total = functools.reduce(Mix.plus, islice(works, requests))
        seconds = visits[min(end, len(visits) - 1)].at_s - visits[start].at_s
        stretches.append(Stretch(requests, seconds, total.times(1 / requests)))
    return stretches


def highest_mean_rate(stretches: Sequence[Stretch], ceiling_for: Callable[[Mix], Ceiling], ttft_s: float) -> float:
    ceilings = [ceiling_for(stretch.request) for stretch in stretches]

    def keeps_up(rate: float) -> bool:
        backlog_s, late = 0.0, 0
        for stretch, ceiling in zip(stretches, ceilings, strict=True):
            if not ceiling.rate:
                late += 1
                continue
            backlog_s = max(0.0, backlog_s + stretch.requests / ceiling.rate - stretch.seconds / rate)
            late += backlog_s > (_SLACK.get(ceiling.pool, 0) * stretch.request.draws * ceiling.step_s or ttft_s)
        return late <= _LATE * len(stretches)

    return highest(keeps_up)
