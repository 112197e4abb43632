"""What became of a workload's requests, measured or simulated, and the figures that follow from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving_core.slo import SLO

ATTAINMENT = 0.9  # the fraction of requests that must meet the targets
LATENCIES = ("ttft", "tpot", "itl", "e2el")

Floats = NDArray[np.float64]


class Stages(NamedTuple):
    """A request's seconds in each stage, as in a reply's `baton` object. Here `queue` is all before the prefill."""

    queue: float
    prefill: float
    handoff: float
    decode: float


@dataclass(frozen=True, slots=True)
class Outcome:
    """What became of one request."""

    sent_at: float
    e2el_s: float
    error: str = ""
    ttft_s: float = 0.0
    input_len: int = 0
    output_len: int = 0
    cached_tokens: int = 0
    stages: Stages | None = None  # only Baton reports them
    split: bool = False  # its prompt went to a prefill worker

    @property
    def tpot_s(self) -> float:
        if self.output_len <= 1:
            return 0.0
        return (self.e2el_s - self.ttft_s) / (self.output_len - 1)

    def meets(self, targets: SLO) -> bool:
        return not self.error and self.ttft_s <= targets.ttft_s and self.tpot_s <= targets.tpot_s


@dataclass(frozen=True)
class Run:
    """The outcomes of a whole workload."""

    outcomes: Sequence[Outcome]
    gaps_s: Sequence[float]  # between a stream's tokens
    gap_counts: Sequence[int] | None = None  # how often each occurred, if not once

    @property
    def completed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def duration_s(self) -> float:
        start_s = min(outcome.sent_at for outcome in self.outcomes)
        end_s = max(outcome.sent_at + outcome.e2el_s for outcome in self.outcomes)
        return end_s - start_s

    def attainment(self, targets: SLO) -> float:
        return sum(outcome.meets(targets) for outcome in self.outcomes) / len(self.outcomes)

    def latencies_ms(self, name: str) -> tuple[Floats, Floats]:
        """Values and weights, for one of `LATENCIES`."""
        values_s = self.gaps_s
        counts = self.gap_counts
        if name != "itl":
            outcomes = self.completed
            if name == "tpot":
                outcomes = [outcome for outcome in outcomes if outcome.output_len > 1]
            values_s = [getattr(outcome, f"{name}_s") for outcome in outcomes]
            counts = None
        weights = np.array(counts, float) if counts else np.ones(len(values_s))
        return 1e3 * np.array(values_s, float), weights

    def mean_stages(self) -> Stages | None:
        reported = [outcome.stages for outcome in self.outcomes if outcome.stages]
        if not reported:
            return None
        return Stages(*map(float, np.mean(reported, axis=0)))


def percentiles(values: Floats, weights: Floats, points: Sequence[float]) -> list[float]:
    """What numpy would give for the list in which each value is repeated as often as its weight says."""
    order = np.argsort(values)
    sorted_values = values[order]
    ends = np.cumsum(weights[order])
    ranks = np.array(points) / 100 * (ends[-1] - 1)
    below = sorted_values[np.searchsorted(ends, np.floor(ranks), "right")]
    above = sorted_values[np.searchsorted(ends, np.ceil(ranks), "right")]
    return [float(value) for value in below + (above - below) * (ranks % 1)]


def summarize(run: Run, targets: SLO) -> dict[str, Any]:
    """A run's figures, under the keys of `vllm bench serve` where it has them. A latency of no request is None."""
    completed = run.completed
    duration_s = max(run.duration_s, 1e-9)
    input_tokens = sum(outcome.input_len for outcome in completed)
    output_tokens = sum(outcome.output_len for outcome in completed)
    figures: dict[str, Any] = {
        "duration": duration_s,
        "completed": len(completed),
        "failed": len(run.outcomes) - len(completed),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "total_cached_tokens": sum(outcome.cached_tokens for outcome in completed),
        "request_throughput": len(completed) / duration_s,
        "request_goodput": sum(outcome.meets(targets) for outcome in completed) / duration_s,
        "output_throughput": output_tokens / duration_s,
        "total_token_throughput": (input_tokens + output_tokens) / duration_s,
        "max_concurrent_requests": _max_concurrency(run.outcomes),
        "attainment": run.attainment(targets),
        "slo_ttft_ms": 1e3 * targets.ttft_s,
        "slo_tpot_ms": 1e3 * targets.tpot_s,
    }
    for name in LATENCIES:
        for statistic, value_ms in _statistics(*run.latencies_ms(name)).items():
            figures[f"{statistic}_{name}_ms"] = value_ms

    stages = run.mean_stages()
    figures["mean_stage_ms"] = {name: 1e3 * seconds for name, seconds in stages._asdict().items()} if stages else None
    errors = Counter(outcome.error for outcome in run.outcomes if outcome.error)
    figures["failures"] = dict(errors.most_common())
    return figures


def _max_concurrency(outcomes: Sequence[Outcome]) -> int:
    starts = [(outcome.sent_at, 1) for outcome in outcomes]
    ends = [(outcome.sent_at + outcome.e2el_s, -1) for outcome in outcomes]
    return max(accumulate(change for _, change in sorted(starts + ends)))


def _statistics(values: Floats, weights: Floats) -> dict[str, float | None]:
    if not len(values):
        return dict.fromkeys(("mean", "std", "median", "p90", "p99"))
    mean = float(np.average(values, weights=weights))
    std = float(np.average((values - mean) ** 2, weights=weights) ** 0.5)
    median, p90, p99 = percentiles(values, weights, (50, 90, 99))
    return {"mean": mean, "std": std, "median": median, "p90": p90, "p99": p99}
