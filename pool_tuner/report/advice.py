"""All that `baton tune` has to say, for the terminal, the JSON file and the page alike."""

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
from pool_tuner.search import explain
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import Candidate, Mapper
from proxy.limits import IN_FLIGHT
from serving_core.slo import SLO

_OVERLOAD, _QUIET = 1.25, 0.01
_UNBOUNDED_GAP_S = 3600.0
_SPARE_ROOM = 2  # times the mean number of requests in flight
_COUNTS = ("prefill", "decode", "unified")


@dataclass(frozen=True)
class Verified:
    rate: float
    predicted: dict[str, Any]
    measured: dict[str, Any]


@dataclass(frozen=True)
class Advice:
    profile: Profile
    targets: SLO
    ranking: Sequence[Candidate]
    splitting: str
    bottleneck: str
    rate: float  # the best layout's goodput, or a quiet rate if it has none...
    run: Run  # ...and a run at that rate
    notes: Sequence[str] = ()
    verified: Verified | None = None
    workload: str = ""  # in words
    interrupted: bool = False

    @property
    def best(self) -> Candidate:
        return self.ranking[0]

    def flags(self) -> dict[str, Any]:
        """Of `baton up`, to serve with the best layout. Random weights are for timing alone, so it has real ones."""
        return {name: value for name, value in self.trial_flags().items() if name != "load_format"}

    def trial_flags(self) -> dict[str, Any]:
        """Of `baton up`, to time the best layout with workers like those that were profiled."""
        profile, layout = self.profile, self._fields(self.best.layout)
        if not self.best.layout.prefill:
            del layout["split"]
        flags = {name: layout.pop(name) for name in _COUNTS} | profile.settings
        flags |= {"threads": profile.threads} if profile.device == "cpu" else {}
        flags |= {name: value for name, value in layout.items() if value != 1 or name.startswith("max_")}
        flags |= {"slo_ttft": f"{1e3 * self.targets.ttft_s:g}", "slo_tpot": f"{1e3 * self.targets.tpot_s:g}"}
        in_flight = self.rate * fmean(outcome.e2el_s for outcome in self.run.outcomes)
        if (wanted := 1 << round(_SPARE_ROOM * in_flight).bit_length()) > IN_FLIGHT:
            flags["max_in_flight"] = wanted
        return {name: value for name, value in flags.items() if value}

    def layout_for(self, rate: float) -> Layout:
        """The best layout, with each pool grown or shrunk by whole workers until it would serve that rate."""
        layout = self.best.layout
        factor = rate / self.best.goodput
        prefill, decode, unified = (math.ceil(round(factor * getattr(layout, role), 9)) for role in _COUNTS)
        return dataclasses.replace(layout, prefill=prefill, decode=decode, unified=unified)

    def _fields(self, layout: Layout) -> dict[str, Any]:
        """Under the names of the flags."""
        fields = {name: value for name, value in vars(layout).items() if not name.endswith("_degree")}
        for role in (role for role in _COUNTS if fields[role]):
            worker = layout.worker_profile(role, self.profile)
            fields |= {f"{role}_tp": worker.tp, f"{role}_pp": worker.pp}
        return fields

    def up_line(self) -> str:
        words = [word for name, value in self.flags().items() for word in (f"--{name.replace('_', '-')}", str(value))]
        return plain(shlex.join(["baton", "up", self.profile.model, *words]))

    def compose_line(self) -> str:
        layout, values = self.best.layout, {"model": self.profile.model} | self.flags()
        variables = [f"BATON_{name.upper()}={shlex.quote(str(values[name]))}" for name in values if name not in _COUNTS]
        if (
            self.profile.device == "cpu"
            and (ranks := max(layout.worker_profile(r, self.profile).degree.ranks for r in _COUNTS)) > 1
        ):
            variables.append(f"WORKER_CPUS={ranks * self.profile.threads}")
        scales = [f"--scale {pool}={getattr(layout, pool)}" for pool in _COUNTS if pool != "unified" or layout.unified]
        files = [] if self.profile.device == "cpu" else ["-f docker-compose.yml -f docker-compose.gpu.yml"]
        return plain(" ".join([*variables, "docker compose", *files, "up", *scales]))

    def as_json(self) -> str:
        def entry(candidate: Candidate) -> dict[str, Any]:
            fields = dataclasses.asdict(candidate)
            del fields["layout"]
            return self._fields(candidate.layout) | fields

        document = {
            "best": entry(self.best),
            "candidates": list(map(entry, self.ranking)),
            "splitting": self.splitting,
            "bottleneck": self.bottleneck,
            "workload": self.workload,
            "interrupted": self.interrupted,
            "up": self.up_line(),
            "compose": self.compose_line(),
            "predicted": summarize(self.run, self.targets),
            "verified": self.verified and dataclasses.asdict(self.verified),
            "notes": list(self.notes),
        }
        return json.dumps(document, indent=2)


def advise(profile: Profile, judge: GoodputEvaluator, ranking: Sequence[Candidate], mapper: Mapper) -> Advice:
    best = ranking[0]
    if best.goodput:
        rate = best.goodput
        (run, _), (overloaded, _) = mapper(judge.simulate_at, [(best.layout, rate), (best.layout, _OVERLOAD * rate)])
        bottleneck = explain.on_swings(best.layout, rate, judge) or explain.on_bottleneck(
            best.layout, _OVERLOAD * rate, overloaded, judge
        )
    else:
        unbounded = dataclasses.replace(judge, targets=SLO(judge.targets.ttft_s, _UNBOUNDED_GAP_S))
        layout = next((each.layout for each in ranking if each.layout.family == "unified"), best.layout)
        rate = _QUIET * unbounded.ceiling(layout).rate
        run, _ = judge.simulate_at((layout, rate))
        bottleneck = explain.on_hopeless(run, judge)
    return Advice(profile, judge.targets, ranking, explain.on_splitting(ranking), bottleneck, rate, run.run)
