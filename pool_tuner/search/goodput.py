"""Finds one layout's goodput by simulating it at several rates."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile
from pool_tuner.report.results import ATTAINMENT, Outcome
from pool_tuner.search.bursts import Window, highest_mean_rate
from pool_tuner.search.rate_search import highest_rate
from pool_tuner.search.throughput_bound import ThroughputBound, throughput_bound_of
from pool_tuner.simulation.cluster import Simulated, Simulation
from pool_tuner.workloads.workload import Workload
from serving_core.cost_model.capacity import StepWork
from serving_core.slo import SLO

FULLEST = 0.95  # of the ceiling. At the ceiling itself, chance alone makes a queue grow without bound.
_QUIETEST = 1 / 64  # of the ceiling. A layout that fails there has no goodput to speak of.
WARM_UP = 0.15  # of the requests. They find the cluster empty, and so are not counted.


class OutOfTime(Exception):
    pass


class _Decided(Exception):
    pass


@dataclass(frozen=True)
class GoodputEvaluator:
    profile: Profile
    workload: Workload  # whose arrivals are stretched to each rate
    request: StepWork  # the mean one
    targets: SLO
    stretches: Sequence[Window] = ()  # of the workload that this one is a sample of
    deadline: float = math.inf  # by the monotonic clock

    def ceiling(self, layout: Layout) -> ThroughputBound:
        return throughput_bound_of(layout, self.profile, self.request, self.targets.tpot_s)

    def through_swings(self, layout: Layout) -> tuple[float, str]:
        ceiling_for = partial(throughput_bound_of, layout, self.profile, tpot_s=self.targets.tpot_s)
        return highest_mean_rate(self.stretches, ceiling_for, self.targets.ttft_s)

    def goodput(self, layout: Layout, guess: float, tolerance: float, to_beat: float = 0.0) -> float:
        """The highest rate at which enough requests meet the targets. 0 if that is below `to_beat`."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        most = min(FULLEST * self.ceiling(layout).rate, self.through_swings(layout)[0])
        if most <= to_beat:
            return 0.0
        least = to_beat or _QUIETEST * most
        return highest_rate(lambda rate: self.passes(layout, rate), guess, least=least, most=most, tolerance=tolerance)

    def passes(self, layout: Layout, rate: float) -> bool:
        workload, counts = self.workload.at_rate(rate), [0, 0]  # missed, met
        from_s = self._counted_from_s(workload)

        def watch(outcome: Outcome) -> None:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            if outcome.sent_at >= from_s:
                counts[outcome.meets(self.targets)] += 1
                if counts[0] > (1 - ATTAINMENT) * self._counted:
                    raise _Decided

        try:
            Simulation(self.profile, layout, self.targets).run(workload, watch)
        except _Decided:
            return False
        return counts[1] >= ATTAINMENT * sum(counts)

    def simulate_at(self, point: tuple[Layout, float]) -> tuple[Simulated, float]:
        """A whole run of a layout at a rate, and the share of its counted requests that met the targets."""
        layout, rate = point
        result = Simulation(self.profile, layout, self.targets).run(workload := self.workload.at_rate(rate))
        from_s = self._counted_from_s(workload)
        counted = [outcome.meets(self.targets) for outcome in result.run.outcomes if outcome.sent_at >= from_s]
        return result, sum(counted) / len(counted)

    @cached_property
    def _counted(self) -> int:
        return self.workload.requests - int(WARM_UP * self.workload.requests)

    def _counted_from_s(self, workload: Workload) -> float:
        return workload.sessions[int(WARM_UP * len(workload.sessions))].at_s
