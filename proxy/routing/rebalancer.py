"""Says how large each pool should be, and which workers to move. It does no I/O, and is told the time.

It goes by the work that the workers report having done, whoever sent it and whichever pool did it, and by what is
still queued. So every proxy comes to the same answer, and a move does not change the measure that led to it.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from statistics import fmean

from proxy.routing.cost_model import WorkerCosts
from serving_core.cost_model.capacity import StepWork, WorkerCapacity
from serving_core.cost_model.step_time import StepTime

POOLS = ("prefill", "decode")

_AIM = 0.75  # of a recommended pool's capacity; the rest is for bursts
_WORTHWHILE = 0.85  # a move must bring the busier pool's load down to this share of what it is
_CALM = 0.4  # below this load no pool needs help
_PATIENCE = 0.25  # of the window: how long a move must have looked worthwhile, with the pools as they are


@dataclass(frozen=True)
class RebalancePolicy:
    moves: bool = False  # else it only recommends
    window_s: float = 30.0
    min_prefill: int = 1
    min_decode: int = 1

    @property
    def tick_s(self) -> float:
        """Between readings."""
        return min(1.0, self.window_s / 8)


@dataclass(frozen=True)
class LoadSample:
    worker: WorkerCosts
    done: StepWork  # since its start
    backlog_s: float  # of prompts
    requests: int  # that run, receive KV, or wait for room to


class Rebalancer:
    def __init__(self, policy: RebalancePolicy, tpot_s: float) -> None:
        self.policy, self._gap_s = policy, tpot_s
        self.needs = dict.fromkeys(POOLS, 0.0)  # workers, were they fully busy
        self._most_useful = dict.fromkeys(POOLS, 1)  # workers
        self._readings: dict[str, LoadSample] = {}
        self._totals: deque[tuple[float, StepWork]] = deque()  # of the cluster's work, through the window
        self._requests: deque[dict[str, int]] = deque()  # that each pool had work for, at the times of `_totals`
        self._wish: tuple[object, float] = None, 0.0  # the direction of a move and the pools then; since when

    @property
    def recommended(self) -> dict[str, int]:
        """The sizes that the amount of work calls for. `bottleneck.diagnose` has the last word."""
        least = {"prefill": self.policy.min_prefill, "decode": self.policy.min_decode}
        wanted = {pool: min(math.ceil(self.needs[pool] / _AIM), self._most_useful[pool]) for pool in POOLS}
        return {pool: max(least[pool], wanted[pool]) for pool in POOLS}

    def observe(self, readings: Sequence[LoadSample], now: float) -> list[tuple[str, str]]:
        """Take the ready workers' readings, every `tick_s`. Returns the moves that are due: id, new role."""
        before, self._readings = self._readings, {r.worker.id: r for r in readings if r.worker.role in POOLS}
        total = self._totals[-1][1] if self._totals else StepWork()
        for name in self._readings.keys() & before.keys():
            total = total.plus(self._readings[name].done).plus(before[name].done, -1)
        self._totals.append((now, total))
        self._requests.append(self._count_requests())
        while len(self._totals) > 2 and self._totals[1][0] <= now - self.policy.window_s:
            self._totals.popleft()
            self._requests.popleft()
        then, earlier = self._totals[0]
        if not self._readings:  # nothing is known, so what was recommended stands
            return []
        # Sums of many floats do not cancel exactly.
        done = StepWork(*(max(0, round(amount)) for amount in total.plus(earlier, -1)))
        self._estimate(done.times(1 / max(now - then, _PATIENCE * self.policy.window_s)))
        return self._moves(now)

    def _pool(self, role: str) -> list[LoadSample]:
        return [reading for reading in self._readings.values() if reading.worker.role == role]

    def _count_requests(self) -> dict[str, int]:
        with_prompts = [each for each in self._readings.values() if each.worker.role == "prefill" or each.backlog_s]
        return {
            "prefill": sum(reading.requests for reading in with_prompts),
            "decode": sum(reading.requests for reading in self._pool("decode") or self._readings.values()),
        }

    def _estimate(self, each_s: StepWork) -> None:
        window_s = self.policy.window_s
        backlog_s = sum(min(each.backlog_s, window_s * each.requests) for each in self._readings.values())
        prefill = 1 / self._pace("prefill", StepWork()).headroom(each_s.prompts) + backlog_s / window_s
        decode = 0.0
        if each_s.sampled_tokens:
            pace = self._pace("decode", each_s.decodes.times(1 / each_s.sampled_tokens))
            most = each_s.decodes.times(headroom := pace.headroom(each_s.decodes))
            # A pool that has fallen behind does little more work than one that is just full. Its queue tells.
            streams = sum(reading.requests for reading in self._pool("decode"))
            decode = max(1 / headroom, streams / (most.sampled_tokens * pace.period_s(most)))
        needs = {"prefill": prefill, "decode": decode}
        # However long a request is, it keeps only one worker of a pool busy.
        self._most_useful = {pool: max(1, *(counts[pool] for counts in self._requests)) for pool in POOLS}
        self.needs = {pool: min(need, float(self._most_useful[pool])) for pool, need in needs.items()}

    def _pace(self, role: str, one_stream: StepWork) -> WorkerCapacity:
        """Of that pool's mean worker. A target that a lone stream would miss is raised to a little over its gap."""
        workers = [reading.worker for reading in self._pool(role) or self._readings.values()]
        step = StepTime(*map(fmean, zip(*(astuple(worker.step) for worker in workers), strict=True)))
        sizes = (
            round(fmean(getattr(worker, name) for worker in workers))
            for name in ("batch_tokens", "mixed_tokens", "max_num_seqs", "slots")
        )
        batch_tokens, mixed_tokens, max_num_seqs, slots = sizes
        tpot_s = max(self._gap_s, 1.1 * step.of(one_stream))
        return WorkerCapacity(step.of, batch_tokens, mixed_tokens, max_num_seqs, slots, tpot_s)

    def _moves(self, now: float) -> list[tuple[str, str]]:
        policy, total, present = self.policy, len(self._readings), len(self._pool("prefill"))
        allowed = range(policy.min_prefill, total - policy.min_decode + 1)

        def load(prefill: int) -> float:
            return max(self.needs["prefill"] / prefill, self.needs["decode"] / (total - prefill))

        best = min(allowed, key=lambda prefill: (load(prefill), abs(prefill - present)), default=present)
        if present in allowed and (load(present) < _CALM or load(best) > _WORTHWHILE * load(present)):
            best = present
        wish = best > present, best < present, present, total
        if wish != self._wish[0]:
            self._wish = wish, now
        if now - self._wish[1] < _PATIENCE * policy.window_s:
            return []
        self._wish = wish, now if best != present else self._wish[1]
        source, target = POOLS[::-1] if best > present else POOLS
        idlest = sorted(self._pool(source), key=lambda reading: (reading.requests, reading.backlog_s))
        return [(reading.worker.id, target) for reading in idlest[: abs(best - present)]]
