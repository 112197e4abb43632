"""Decides which layouts to simulate. The likeliest winners come first, since time may run out."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from pool_tuner.layout import Family, Layout
from pool_tuner.search.goodput import MAX_UTILIZATION, GoodputEvaluator, OutOfTime
from pool_tuner.search.layout_space import LayoutSpace
from pool_tuner.search.process_pool import ParallelMap

PRECISION = 0.03  # to which the goodput of a layout that could win is found

_ROUGH_PRECISION = 0.1  # for a layout that cannot win
_MAX_CLIMBS = 4
_LAYOUTS_AT_ONCE = 32  # handed to the processes


@dataclass(frozen=True)
class Candidate:
    """A layout in the ranking."""

    layout: Layout
    goodput: float
    throughput_bound: float
    simulated: bool = True  # if not, time ran out, and the goodput is estimated from the bound


class _Task(NamedTuple):
    layout: Layout
    guess: float
    precision: float
    to_beat: float


class LayoutSearch:
    """Hill climbing within each family of layouts, from the starts with the highest throughput bounds."""

    def __init__(
        self, evaluator: GoodputEvaluator, devices: int, parallel_map: ParallelMap, time_limit_s: float
    ) -> None:
        self.cut_short = False  # by the time limit or by Ctrl-C
        self.interrupted = False  # by Ctrl-C
        self._evaluator = replace(evaluator, deadline=time.monotonic() + time_limit_s)
        self._space = LayoutSpace(evaluator, devices)
        self._map = parallel_map
        self._bound = cache(lambda layout: evaluator.throughput_bound(layout).rate)
        self._goodputs: dict[Layout, float] = {}
        self._tried: set[Layout] = set()  # these and the challengers that lost

    def run(self, on_stage: Callable[[str], object] = lambda stage: None) -> list[Candidate]:
        """The ranking, best first. It has every plain ratio, and each layout that was once the best of its family.

        Ctrl-C ends the search as the time limit does, unless no layout has been simulated yet.
        """
        ratios = sorted(self._space.ratios(), key=self._bound, reverse=True)
        plain_ratios = [layout for layout in ratios if layout.is_plain_ratio]
        try:
            on_stage("The likeliest layouts")
            self._try_the_likeliest(ratios)
            on_stage("Budgets, batch limits and routing")
            self._climb("unified")
            self._climb("split")
            on_stage("Mixed layouts")
            self._try_mixed()
            on_stage("The other ratios")
            self._try_the_rest([*plain_ratios, self._space.unified()[0]])
        except KeyboardInterrupt:
            if not self._goodputs:
                raise
            self.interrupted = True
            self.cut_short = True
        return self._ranking(plain_ratios)

    def _try_the_likeliest(self, ratios: Sequence[Layout]) -> None:
        unified = [
            replace(layout, max_batch_tokens=self._space.budget_within_tpot(layout.decode_degree))
            for layout in self._space.unified()
        ]
        # The first two are simulated however long that takes, so that there is always an answer.
        self._simulate([*ratios[:1], unified[0]], ignore_deadline=True)
        self._simulate(unified[1:])
        self._simulate(ratios[1:3])
        self._climb("split", among=ratios)

    def _try_mixed(self) -> None:
        best_split = self._best("split")
        if best_split and self._space.devices > 2:
            self._simulate(self._space.mixed(best_split))
            self._climb("mixed")

    def _try_the_rest(self, layouts: Sequence[Layout]) -> None:
        self._simulate([layout for layout in layouts if layout not in self._goodputs], precision=_ROUGH_PRECISION)

    def _climb(self, family: Family, among: Sequence[Layout] = ()) -> None:
        """Challenge a family's best layout with its neighbours, or with `among`, until it stays the best.

        One run at a slightly higher rate than the best's disposes of most challengers.
        """
        for _ in range(_MAX_CLIMBS):
            best = self._best(family)
            if not best:
                return
            challengers = [layout for layout in among or self._space.neighbours(best) if layout not in self._tried]
            self._simulate(challengers, to_beat=self._goodputs[best] * (1 + PRECISION))
            if self._best(family) == best:
                return

    def _simulate(
        self,
        layouts: Sequence[Layout],
        *,
        precision: float = PRECISION,
        to_beat: float = 0.0,
        ignore_deadline: bool = False,
    ) -> None:
        """Record each layout's goodput, unless it is below `to_beat` or time runs out."""
        evaluator = replace(self._evaluator, deadline=math.inf) if ignore_deadline else self._evaluator
        for start in range(0, len(layouts), _LAYOUTS_AT_ONCE):
            if time.monotonic() > evaluator.deadline:
                self.cut_short = True
                return
            batch = layouts[start : start + _LAYOUTS_AT_ONCE]
            tasks = [_Task(layout, to_beat or self._estimate(layout), precision, to_beat) for layout in batch]
            for layout, goodput in zip(batch, self._map(partial(_goodput, evaluator), tasks), strict=True):
                self._tried.add(layout)
                if goodput is None:
                    self.cut_short = True
                elif goodput or not to_beat:
                    self._goodputs[layout] = goodput

    def _best(self, family: Family) -> Layout | None:
        members = (layout for layout in self._goodputs if layout.family == family)
        return max(members, key=self._goodputs.__getitem__, default=None)

    def _estimate(self, layout: Layout) -> float:
        """Suppose that it reaches the same fraction of its bound as the most similar layout that was simulated."""
        utilization = MAX_UTILIZATION
        comparable = [other for other in self._goodputs if other.split == layout.split and self._bound(other)]
        if comparable:
            nearest = min(comparable, key=lambda other: abs(other.prefill - layout.prefill))
            utilization = self._goodputs[nearest] / self._bound(nearest)
        estimate = utilization * self._bound(layout)
        best_split = self._best("split")
        return min(estimate, self._goodputs[best_split]) if best_split else estimate

    def _ranking(self, plain_ratios: Sequence[Layout]) -> list[Candidate]:
        candidates = [Candidate(layout, goodput, self._bound(layout)) for layout, goodput in self._goodputs.items()]
        for layout in plain_ratios:
            if layout not in self._goodputs:
                candidates.append(Candidate(layout, self._estimate(layout), self._bound(layout), simulated=False))
        return sorted(candidates, key=_rank)


def _rank(candidate: Candidate) -> tuple[float, bool, float, bool]:
    """Among equals, a simulated layout leads, and then one that does not split. With no goodput, the bound decides."""
    bound = 0.0 if candidate.goodput else candidate.throughput_bound
    return -candidate.goodput, not candidate.simulated, -bound, candidate.layout.family != "unified"


def _goodput(evaluator: GoodputEvaluator, task: _Task) -> float | None:
    """This runs in the pool's processes. None means that time ran out."""
    try:
        return evaluator.goodput(task.layout, task.guess, task.precision, task.to_beat)
    except OutOfTime:
        return None
