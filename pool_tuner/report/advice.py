"""Everything that `baton tune` has to say, for the terminal, the JSON file and the HTML page alike."""

import dataclasses
import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile
from pool_tuner.report.results import Run, summarize
from pool_tuner.report.terminal import plain
from pool_tuner.search.explain import explain_bursts, explain_overload, explain_splitting, explain_unreachable_targets
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import Candidate
from pool_tuner.search.process_pool import ParallelMap
from proxy.limits import IN_FLIGHT
from serving_core.slo import SLO

COMPOSE_NOTE = (
    "Run the compose line in deploy/, and copy its variables to .env so that a later `up` keeps them. "
    "On a running cluster, another model or KV type also needs a new BATON_RELEASE."
)

_OVERLOAD = 1.25  # times the goodput, for the run that shows the bottleneck
_IDLE = 0.01  # of the throughput bound, for a run in which requests hardly overlap
_UNLIMITED_TPOT_S = 3600.0
_IN_FLIGHT_HEADROOM = 2  # times the mean number of requests in flight


@dataclass(frozen=True)
class Verified:
    """The figures of a real run of the best layout, beside those of the same run simulated."""

    rate: float
    predicted: dict[str, Any]
    measured: dict[str, Any]


@dataclass(frozen=True)
class Advice:
    """The result of a search: the ranking, its explanation, and the commands that start the best layout."""

    profile: Profile
    targets: SLO
    ranking: Sequence[Candidate]
    splitting: str  # whether it pays, in words
    bottleneck: str  # in words
    rate: float  # the best layout's goodput, or a very low rate if it has none
    run: Run  # at that rate
    notes: Sequence[str] = ()
    verified: Verified | None = None
    workload: str = ""  # in words
    interrupted: bool = False

    @property
    def best(self) -> Candidate:
        return self.ranking[0]

    def trial_flags(self) -> dict[str, Any]:
        """The flags of `baton up` that run the best layout with workers like those that were profiled."""
        layout = self.best.layout
        flags: dict[str, Any] = {**layout.counts, **self.profile.settings}
        if self.profile.device == "cpu":
            flags["threads"] = self.profile.threads
        if layout.prefill:
            flags["split"] = layout.split
        if layout.unified:  # such a worker is simulated with no fixed limit here, unless the layout gives one
            flags.pop("max_mixed_tokens", None)
        flags |= {name: limit for name, limit in _limit_flags(layout).items() if limit}
        flags |= {name: degree for name, degree in self._degree_flags(layout).items() if degree > 1}
        flags["slo_ttft"] = f"{1e3 * self.targets.ttft_s:g}"
        flags["slo_tpot"] = f"{1e3 * self.targets.tpot_s:g}"

        mean_in_flight = self.rate * fmean(outcome.e2el_s for outcome in self.run.outcomes)
        max_in_flight = 1 << round(_IN_FLIGHT_HEADROOM * mean_in_flight).bit_length()
        if max_in_flight > IN_FLIGHT:
            flags["max_in_flight"] = max_in_flight
        return {name: value for name, value in flags.items() if value}

    def serving_flags(self) -> dict[str, Any]:
        """The same, but with real weights, since random ones are only for timing."""
        flags = self.trial_flags()
        flags.pop("load_format", None)
        return flags

    def layout_for(self, rate: float) -> Layout:
        """The best layout, with each pool grown or shrunk by whole workers until it would serve that rate."""
        layout = self.best.layout
        factor = rate / self.best.goodput
        prefill, decode, unified = (math.ceil(round(factor * count, 9)) for count in layout.counts.values())
        return dataclasses.replace(layout, prefill=prefill, decode=decode, unified=unified)

    def up_line(self) -> str:
        words = ["baton", "up", self.profile.model]
        for name, value in self.serving_flags().items():
            words += [f"--{name.replace('_', '-')}", str(value)]
        return plain(shlex.join(words))

    def compose_line(self) -> str:
        layout = self.best.layout
        values = {"model": self.profile.model} | self.serving_flags()
        words = [
            f"BATON_{name.upper()}={shlex.quote(str(value))}"
            for name, value in values.items()
            if name not in layout.counts
        ]
        ranks = max(layout.worker_profile(role, self.profile).degree.ranks for role in layout.counts)
        if self.profile.device == "cpu" and ranks > 1:
            words.append(f"WORKER_CPUS={ranks * self.profile.threads}")
        words.append("docker compose")
        if self.profile.device != "cpu":
            words.append("-f docker-compose.yml -f docker-compose.gpu.yml")
        words.append("up")
        # A count of 0 is given too, or a count in .env would keep workers that the layout does not have.
        words += [f"--scale {role}={count}" for role, count in layout.counts.items()]
        return plain(" ".join(words))

    def as_json(self) -> str:
        document = {
            "best": self._json_entry(self.best),
            "candidates": [self._json_entry(candidate) for candidate in self.ranking],
            "splitting": self.splitting,
            "bottleneck": self.bottleneck,
            "workload": self.workload,
            "interrupted": self.interrupted,
            "up": self.up_line(),
            "compose": self.compose_line(),
            "predicted": summarize(self.run, self.targets),
            "verified": dataclasses.asdict(self.verified) if self.verified else None,
            "notes": list(self.notes),
        }
        return json.dumps(document, indent=2)

    def _json_entry(self, candidate: Candidate) -> dict[str, Any]:
        layout = candidate.layout
        return {
            **layout.counts,
            "split": layout.split,
            **_limit_flags(layout),
            **self._degree_flags(layout),
            "goodput": candidate.goodput,
            "ceiling": candidate.throughput_bound,
            "simulated": candidate.simulated,
        }

    def _degree_flags(self, layout: Layout) -> dict[str, int]:
        flags = {}
        for role, count in layout.counts.items():
            if count:
                worker = layout.worker_profile(role, self.profile)
                flags[f"{role}_tp"] = worker.tp
                flags[f"{role}_pp"] = worker.pp
        return flags


def advise(
    profile: Profile, evaluator: GoodputEvaluator, ranking: Sequence[Candidate], parallel_map: ParallelMap
) -> Advice:
    """Simulate the best layout at its goodput and above it, to say how it behaves and what limits it."""
    targets = evaluator.targets
    layout = ranking[0].layout
    rate = ranking[0].goodput
    if rate:
        overload = _OVERLOAD * rate
        (simulated, _), (overloaded, _) = parallel_map(evaluator.simulate_at, [(layout, rate), (layout, overload)])
        bottleneck = explain_bursts(layout, rate, evaluator)
        bottleneck = bottleneck or explain_overload(layout, overload, overloaded, evaluator)
    else:
        layout = next((each.layout for each in ranking if each.layout.family == "unified"), layout)
        without_tpot_target = dataclasses.replace(evaluator, targets=SLO(targets.ttft_s, _UNLIMITED_TPOT_S))
        rate = _IDLE * without_tpot_target.throughput_bound(layout).rate
        simulated, _ = evaluator.simulate_at((layout, rate))
        bottleneck = explain_unreachable_targets(simulated, targets)
    return Advice(profile, targets, ranking, explain_splitting(ranking), bottleneck, rate, simulated.run)


def _limit_flags(layout: Layout) -> dict[str, int | None]:
    return {
        "max_batch_tokens": layout.max_batch_tokens,
        "max_batch_size": layout.max_batch_size,
        "max_mixed_tokens": layout.max_mixed_tokens,
    }
