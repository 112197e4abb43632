"""Which layouts to simulate, and in what order, so that the likeliest winners come first and time can run out."""

import contextlib
import itertools
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile
from pool_tuner.search.bursts import windows_of
from pool_tuner.search.goodput import FULLEST, WARM_UP, GoodputEvaluator, OutOfTime
from pool_tuner.search.throughput_bound import throughput_bound_of
from pool_tuner.workloads.subsample import sample
from pool_tuner.workloads.workload import Workload
from serving_core.cost_model.capacity import StepWork
from serving_core.sharding import ParallelConfig
from serving_core.slo import SLO

CLOSE, _ROUGH = 0.03, 0.1  # how nearly a goodput is found: for a layout that could win, and for one that cannot
_LIFETIMES = 8  # of a request, that a simulation should last
_FEWEST, _MOST = 400, 1000  # requests in a simulation
_MOST_DECODES = 300_000
_BLOCKS_A_REQUEST = 16  # at least. Larger blocks cost less to simulate, and change little but the waste in the last.
_LEAST_BUDGET = 8
_CLIMBS = 4
_BATCH = 32  # layouts handed out at once

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    goodput: float
    ceiling: float
    simulated: bool = True  # else time ran out, and its goodput is estimated from its ceiling


def make_judge(
    profile: Profile, whole: Workload, targets: SLO, workers: int, requests: int | None, *, even: bool
) -> GoodputEvaluator:
    """Without `requests`, it simulates as many as fill the cluster several times over, within bounds.

    An `even` workload has no busy spells but those of chance, which a simulation does see.
    """
    request, sizes = whole.mean_work(), profile.sizes
    if requests is None:
        requests = min(
            wanted_requests(profile, whole, targets, workers), _MOST, _MOST_DECODES // (int(request.sampled_tokens) + 1)
        )
    length = sum(call.input_len + call.output_len for call in whole.turns()) / whole.requests
    times = 1 << max(0, int(math.log2(length / _BLOCKS_A_REQUEST / sizes.block_size)))

    def coarser(each: Profile) -> dict[str, Any]:
        coarse = {"block_size": sizes.block_size * times, "block_bytes": sizes.block_bytes * times}
        return {"sizes": each.sizes.model_copy(update=coarse | {"blocks": -(-each.sizes.blocks // times)})}

    return GoodputEvaluator(
        profile.changed(coarser),
        sample(whole, requests, WARM_UP),
        request,
        targets,
        () if even else windows_of(whole),
    )


def wanted_requests(profile: Profile, whole: Workload, targets: SLO, workers: int) -> int:
    request = whole.mean_work()
    ceiling = throughput_bound_of(Layout(unified=workers // profile.degree.ranks), profile, request, targets.tpot_s)
    return max(_FEWEST, round(_LIFETIMES * ceiling.rate * request.sampled_tokens * ceiling.step_s))


@contextlib.contextmanager
def processes(count: int) -> Iterator[Mapper]:
    if count == 1:
        yield map
        return
    # Ctrl-C is this process's to handle. The others inherit that they ignore it, and so do while they still import.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        pool = multiprocessing.get_context("spawn").Pool(count)
    finally:
        signal.signal(signal.SIGINT, handler)
    with pool:
        yield pool.imap


class Search:
    def __init__(self, judge: GoodputEvaluator, workers: int, mapper: Mapper, seconds: float) -> None:
        self._judge, self._workers, self._map = replace(judge, deadline=time.monotonic() + seconds), workers, mapper
        self._found: dict[Layout, float] = {}
        self._tried: set[Layout] = set()
        self.cut_short = False
        self.interrupted = False
        self._ceiling = cache(lambda layout: judge.ceiling(layout).rate)

    def run(self, on_stage: Callable[[str], object] = lambda stage: None) -> list[Candidate]:
        """Best first: every plain ratio, and whatever else was found to be the best of its kind so far.

        Ctrl-C ends the search as running out of time does, unless no layout has been measured yet.
        """
        count, degrees = self._workers, [None, *self._judge.profile.degrees[1:]]
        ratios = [ratio for pair in itertools.product(degrees, repeat=2) for ratio in self._ratios(*pair)]
        ratios.sort(key=self._ceiling, reverse=True)
        plain = [ratio for ratio in ratios if ratio.is_plain_ratio]
        unsplit = [Layout(unified=n, decode_degree=d) for d in degrees if (n := count // self._ranks(d))]
        try:
            self._search(ratios, unsplit, on_stage)
        except KeyboardInterrupt:
            if not self._found:
                raise
            self.interrupted = self.cut_short = True
        return self._ranking(plain)

    def _search(self, ratios: Sequence[Layout], unsplit: Sequence[Layout], on_stage: Callable[[str], object]) -> None:
        unified, *rivals = (replace(each, max_batch_tokens=self._smooth_budget(each.decode_degree)) for each in unsplit)
        on_stage("The likeliest layouts")
        self._measure([*ratios[:1], unified], CLOSE, patient=True)
        self._measure(rivals, CLOSE)
        self._measure(ratios[1:3], CLOSE)
        self._climb("split", ratios)
        on_stage("Budgets, batch limits and routing")
        self._climb("unified")
        self._climb("split")
        on_stage("Mixed layouts")
        if ratios and self._workers > 2:
            self._measure(self._mixed_seeds(), CLOSE)
            self._climb("mixed")
        on_stage("The other ratios")
        plain = [ratio for ratio in ratios if ratio.is_plain_ratio]
        self._measure([layout for layout in [*plain, unsplit[0]] if layout not in self._found], _ROUGH)

    def _ranking(self, plain: Sequence[Layout]) -> list[Candidate]:
        candidates = [Candidate(layout, goodput, self._ceiling(layout)) for layout, goodput in self._found.items()]
        candidates += [self._estimate(layout) for layout in plain if layout not in self._found]
        # Among equals the simplest leads: no split, then the fewest flags.
        return sorted(
            candidates,
            key=lambda c: (-c.goodput, not c.simulated, c.goodput == 0 and -c.ceiling, c.layout.family != "unified"),
        )

    def _ranks(self, degree: ParallelConfig | None) -> int:
        return self._judge.profile.at(degree).degree.ranks

    def _ratios(self, prefill: ParallelConfig | None, decode: ParallelConfig | None) -> Iterator[Layout]:
        for count in range(1, self._workers // self._ranks(prefill) + 1):
            if decodes := (self._workers - count * self._ranks(prefill)) // self._ranks(decode):
                yield Layout(count, decodes, 0, "always", prefill_degree=prefill, decode_degree=decode)

    def _measure(self, layouts: Sequence[Layout], tolerance: float, to_beat: float = 0, patient: bool = False) -> None:
        """`patient`: these are simulated however long that takes, so that there is an answer."""
        judge = replace(self._judge, deadline=math.inf) if patient else self._judge
        for batch in (layouts[start : start + _BATCH] for start in range(0, len(layouts), _BATCH)):
            if time.monotonic() > judge.deadline:
                self.cut_short = True
                return
            tasks = [(layout, to_beat or self._estimate(layout).goodput, tolerance, to_beat) for layout in batch]
            for layout, goodput in zip(batch, self._map(partial(_goodput, judge), tasks), strict=True):
                self._tried.add(layout)
                self.cut_short |= goodput is None
                if goodput is not None and (goodput or not to_beat):
                    self._found[layout] = goodput

    def _climb(self, family: str, among: Sequence[Layout] | None = None) -> None:
        """Challenge a family's best with its neighbours. One run at a slightly higher rate disposes of most."""
        for _ in range(_CLIMBS):
            if not (best := self._best(family)):
                return
            rivals = [rival for rival in among or self._neighbours(best) if rival not in self._tried]
            self._measure(rivals, CLOSE, self._found[best] * (1 + CLOSE))
            if self._best(family) == best:
                return

    def _best(self, family: str) -> Layout | None:
        members = (layout for layout in self._found if layout.family == family)
        return max(members, key=self._found.__getitem__, default=None)

    def _neighbours(self, layout: Layout) -> Iterator[Layout]:
        sizes = self._judge.profile.sizes
        limits = layout.scheduler_config("decode" if layout.prefill else "unified", self._judge.profile)
        for factor in (0.5, 2) if layout.prefill else (0.5, 0.75, 1.5, 2):
            if _LEAST_BUDGET <= (budget := round(limits.batch_tokens * factor)) <= sizes.batch_tokens:
                yield replace(layout, max_batch_tokens=budget if budget < sizes.batch_tokens else None)
            mixed = round(limits.mixed_tokens * factor)
            if layout.prefill and layout.split == "auto" and _LEAST_BUDGET <= mixed <= limits.batch_tokens:
                yield replace(layout, max_mixed_tokens=mixed)
        # Fewer seats keep the steps short, at the price of a queue. That can only matter near the batch that is run.
        ceiling = self._judge.ceiling(layout)
        streams = ceiling.rate * self._judge.request.sampled_tokens * ceiling.step_s / (layout.decode + layout.unified)
        for max_num_seqs in {math.ceil(streams), math.ceil(1.5 * streams)}:
            if 0 < max_num_seqs < limits.max_num_seqs:
                yield replace(layout, max_batch_size=max_num_seqs)
        if layout.family == "split":
            yield replace(layout, split="auto")
        if layout.prefill:
            counts = {"prefill": layout.prefill, "decode": layout.decode, "unified": layout.unified}
            for source, target in ((a, b) for a in counts for b in counts if a != b and counts[a] and counts[b]):
                moved = counts | {source: counts[source] - 1, target: counts[target] + 1}
                rival = replace(layout, prefill=moved["prefill"], decode=moved["decode"], unified=moved["unified"])
                if (
                    rival.family == layout.family
                    and rival.decode
                    and rival.devices(self._judge.profile) <= self._workers
                ):
                    yield rival

    def _mixed_seeds(self) -> list[Layout]:
        """The best ratio, with a quarter and with half of the workers made unified."""
        split, seeds = self._best("split"), []
        assert split
        count, ranks, prefill_ranks = self._workers, self._ranks(split.decode_degree), self._ranks(split.prefill_degree)
        budget = self._smooth_budget(split.decode_degree)
        for unified in sorted({max(1, count // ranks // 4), min(count // ranks // 2, count // ranks - 2)}):
            left = count - unified * ranks
            prefill = min(max(1, round(split.prefill * left / count)), (left - ranks) // prefill_ranks)
            if unified > 0 < prefill:
                counts = prefill, (left - prefill * prefill_ranks) // ranks, unified
                seeds.append(Layout(*counts, "auto", None, None, budget, split.prefill_degree, split.decode_degree))
        return seeds

    def _smooth_budget(self, degree: ParallelConfig | None) -> int | None:
        """The largest power of two whose steps, full of a usual prompt and some streams, stay within the gap target."""
        judge, budget = self._judge, self._judge.profile.sizes.batch_tokens
        if judge.profile.at(degree).step.of(StepWork(1, 0, 1, 1)) > judge.targets.tpot_s:  # then none helps
            return None
        while budget > _LEAST_BUDGET:
            if (
                judge.profile.at(degree).step.of(judge.request.times(budget / judge.request.tokens))
                <= judge.targets.tpot_s
            ):
                break
            budget = 1 << (budget - 1).bit_length() - 1
        return budget if budget < judge.profile.sizes.batch_tokens else None

    def _estimate(self, layout: Layout) -> Candidate:
        """It reaches the same share of its ceiling as the most similar layout that was simulated."""
        share, ceiling = FULLEST, self._ceiling(layout)
        if known := [other for other in self._found if other.split == layout.split and self._ceiling(other)]:
            like = min(known, key=lambda other: abs(other.prefill - layout.prefill))
            share = self._found[like] / self._ceiling(like)
        best = self._found[best_split] if (best_split := self._best("split")) else math.inf
        return Candidate(layout, min(share * ceiling, best), ceiling, simulated=False)


def _goodput(judge: GoodputEvaluator, task: tuple[Layout, float, float, float]) -> float | None:
    try:
        return judge.goodput(*task)
    except OutOfTime:
        return None
