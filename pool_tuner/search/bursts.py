"""The limit that a long workload's bursts set, which a simulation of a short sample cannot see.

The workload is cut into windows. Each has its own throughput bound, and what arrives above that is carried over to the
next window as a backlog.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import mode

from pool_tuner.report.results import ATTAINMENT
from pool_tuner.search.throughput_bound import ThroughputBound
from pool_tuner.workloads.workload import Workload
from serving_core.cost_model.capacity import StepWork, largest_satisfying

_MAX_WINDOWS = 64
_MIN_WINDOW_SESSIONS = 100
# The backlog at which the TPOT passes its target, as a fraction of the time that a request takes to decode.
# These were fitted to whole runs of the Azure trace.
_TOLERATED_BACKLOG = {"decode": 1 / 5, "unified": 1 / 16}
# The fraction of windows that may be late. The other half of the allowed misses is for bursts within a window.
_LATE_WINDOWS = (1 - ATTAINMENT) / 2


@dataclass(frozen=True)
class Window:
    """Some consecutive sessions of a workload."""

    requests: int
    seconds: float  # when the whole workload has a mean rate of one request a second
    mean_work: StepWork


def windows_of(whole: Workload) -> list[Window]:
    sessions = whole.at_rate(1).sessions
    num_windows = min(_MAX_WINDOWS, len(sessions) // _MIN_WINDOW_SESSIONS)
    if not num_windows or not whole.rate:
        return []
    works = whole.work_per_request()
    windows = []
    for start, end in pairwise(len(sessions) * index // num_windows for index in range(num_windows + 1)):
        requests = sum(len(session.turns) for session in sessions[start:end])
        total_work = functools.reduce(StepWork.plus, islice(works, requests))
        seconds = sessions[min(end, len(sessions) - 1)].at_s - sessions[start].at_s
        windows.append(Window(requests, seconds, total_work.times(1 / requests)))
    return windows


def highest_mean_rate(
    windows: Sequence[Window], bound_for: Callable[[StepWork], ThroughputBound], ttft_s: float
) -> tuple[float, str]:
    """The highest mean rate at which few enough windows are late, and the most common bottleneck just above it."""
    bounds = [bound_for(window.mean_work) for window in windows]

    def causes_of_late_windows(rate: float) -> list[str]:
        causes = []
        cause = ""
        backlog_s = 0.0
        for window, bound in zip(windows, bounds, strict=True):
            if not bound.rate:
                causes.append(bound.bottleneck)
                continue
            excess_s = window.requests / bound.rate - window.seconds / rate
            backlog_s = max(0.0, backlog_s + excess_s)
            if excess_s > 0:
                cause = bound.bottleneck
            tolerated_s = _TOLERATED_BACKLOG.get(bound.bottleneck, 0) * window.mean_work.sampled_tokens * bound.step_s
            if backlog_s > (tolerated_s or ttft_s):
                causes.append(cause)
        return causes

    rate = largest_satisfying(lambda rate: len(causes_of_late_windows(rate)) <= _LATE_WINDOWS * len(windows))
    causes = causes_of_late_windows(1.01 * rate + 1e-9)
    return rate, mode(causes) if causes else ""
