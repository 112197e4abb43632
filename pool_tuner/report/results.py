"""What became of a workload's requests, measured or simulated, and the figures that follow from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from serving_core.slo import SLO

ATTAINMENT = 0.9  # the share of requests that must meet the targets
LATENCIES = ("ttft", "tpot", "itl", "e2el")

Floats = NDArray[np.float64]


class Stages(NamedTuple):
    """Seconds, as in a reply's `baton` object, but that the queue is all that comes before the prefill."""

    queue: float
    prefill: float
    handoff: float
    decode: float


@dataclass(frozen=True, slots=True)
class Outcome:
    sent_at: float
    e2el_s: float
    error: str = ""
    ttft_s: float = 0.0
    input_len: int = 0
    output_len: int = 0
    cached_tokens: int = 0
    stages: Stages | None = None  # only Baton tells them
    split: bool = False

    @property
    def tpot_s(self) -> float:
        return (self.e2el_s - self.ttft_s) / (self.output_len - 1) if self.output_len > 1 else 0.0

    def meets(self, targets: SLO) -> bool:
        return not self.error and self.ttft_s <= targets.ttft_s and self.tpot_s <= targets.tpot_s


@dataclass(frozen=True)
class Run:
    outcomes: Sequence[Outcome]
    gaps_s: Sequence[float]  # between a stream's tokens
    gap_counts: Sequence[int] | None = None  # how often each occurred, if not once

    @property
    def completed(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.error]

    @property
    def duration_s(self) -> float:
        return max(o.sent_at + o.e2el_s for o in self.outcomes) - min(o.sent_at for o in self.outcomes)

    def attainment(self, targets: SLO) -> float:
        return sum(outcome.meets(targets) for outcome in self.outcomes) / len(self.outcomes)

    def latencies_ms(self, name: str) -> tuple[Floats, Floats]:
        """Values and weights, for one of `LATENCIES`."""
        if name == "itl":
            values, weights = self.gaps_s, self.gap_counts
        else:
            counted = (o for o in self.completed if name != "tpot" or o.output_len > 1)
            values, weights = [getattr(outcome, f"{name}_s") for outcome in counted], None
        return 1e3 * np.array(values, float), np.array(weights, float) if weights else np.ones(len(values))

    def mean_stages(self) -> Stages | None:
        told = [outcome.stages for outcome in self.outcomes if outcome.stages]
        return Stages(*map(float, np.mean(told, axis=0))) if told else None


def percentiles(values: Floats, weights: Floats, points: Sequence[float]) -> list[float]:
    """As numpy's, of the list in which each value stands as often as its weight says."""
    order = np.argsort(values)
    ends = np.cumsum(weights[order])
    ranks = np.array(points) / 100 * (ends[-1] - 1)
    below, above = (values[order][np.searchsorted(ends, rank, "right")] for rank in (np.floor(ranks), np.ceil(ranks)))
    return [float(value) for value in below + (above - below) * (ranks % 1)]


def summarize(run: Run, targets: SLO) -> dict[str, Any]:
    """Under the keys of `vllm bench serve`, where it has the figure. A latency of no request is None."""
    done, seconds, stages = run.completed, max(run.duration_s, 1e-9), run.mean_stages()
    inputs, outputs = sum(o.input_len for o in done), sum(o.output_len for o in done)
    changes = sorted(change for o in run.outcomes for change in ((o.sent_at, 1), (o.sent_at + o.e2el_s, -1)))
    figures: dict[str, Any] = {
        "duration": seconds,
        "completed": len(done),
        "failed": len(run.outcomes) - len(done),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "total_cached_tokens": sum(outcome.cached_tokens for outcome in done),
        "request_throughput": len(done) / seconds,
        "request_goodput": sum(outcome.meets(targets) for outcome in done) / seconds,
        "output_throughput": outputs / seconds,
        "total_token_throughput": (inputs + outputs) / seconds,
        "max_concurrent_requests": int(np.cumsum([step for _, step in changes]).max()),
        "attainment": run.attainment(targets),
        "slo_ttft_ms": 1e3 * targets.ttft_s,
        "slo_tpot_ms": 1e3 * targets.tpot_s,
    }
    for name in LATENCIES:
        values, weights = run.latencies_ms(name)
        row: list[Any] = [None] * 5
        if len(values):
            mean = float(np.average(values, weights=weights))
            spread = float(np.average((values - mean) ** 2, weights=weights) ** 0.5)
            row = [mean, spread, *percentiles(values, weights, (50, 90, 99))]
        for kind, value in zip(("mean", "std", "median", "p90", "p99"), row, strict=True):
            figures[f"{kind}_{name}_ms"] = value
    figures["mean_stage_ms"] = stages and {name: 1e3 * seconds for name, seconds in stages._asdict().items()}
    figures["failures"] = dict(Counter(outcome.error for outcome in run.outcomes if outcome.error).most_common())
    return figures
