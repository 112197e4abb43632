"""How well `baton simulate` predicts `baton bench`, on workloads that the profile has not seen.

python benchmarks/prediction.py [MODEL] [--runs N] [--profile FILE]

The rates suit the default model on two cores. It exits with 1 if a figure's mean error is over 10%.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import typer

from baton.cli.tuning.bench import sending_to
from baton.cli.tuning.profile import make_profile
from baton.cli.tuning.trial_cluster import trial_cluster
from baton.settings import DEFAULT_MODEL, EngineSettings
from pool_tuner.bench.endpoint import Endpoint
from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import read_profile
from pool_tuner.report.results import summarize
from pool_tuner.report.terminal import number
from pool_tuner.simulation.cluster import Simulation
from pool_tuner.workloads.scenarios import WorkloadSpec, make_workload
from pool_tuner.workloads.workload import Workload
from serving_core.slo import SLO

MOST_MEAN_ERROR = 0.1
FIGURES = ["median_ttft_ms", "median_tpot_ms", "output_throughput"]
LAYOUTS = [
    Layout(prefill=1, decode=1, split="always"),
    Layout(prefill=1, decode=1, split="auto"),
    Layout(unified=2),
]
SPECS = {
    "long prompts": WorkloadSpec(input_len=384, output_len=48, length_spread=0.5, rate=0.45, requests=20),
    "long answers": WorkloadSpec(input_len=48, output_len=160, length_spread=0.5, rate=0.9, requests=32),
    "chat": WorkloadSpec(
        "chat", input_len=48, output_len=48, length_spread=0.5, prefix_len=256, prefixes=2, rate=1.0, requests=32
    ),
    "bursts": WorkloadSpec(
        "shared-prefix",
        input_len=640,
        output_len=64,
        length_spread=0.5,
        prefix_len=512,
        prefixes=2,
        rate=0.8,
        burstiness=0.5,
        requests=30,
    ),
}


@dataclass(frozen=True)
class Prediction:
    """One figure of one workload on one layout: as simulated, and in each real run."""

    predicted: float
    measured: Sequence[float]

    @property
    def error(self) -> float:
        return self.predicted / fmean(self.measured) - 1

    @property
    def spread(self) -> float:
        """The real runs' range, as a share of their mean."""
        return (max(self.measured) - min(self.measured)) / fmean(self.measured)

    def __str__(self) -> str:
        measured = " ".join(map(number, self.measured))
        return f"{number(self.predicted)}, {measured}, {self.error:+.0%}"


def measure(
    model: str, layout: Layout, workloads: Mapping[str, Workload], runs: int
) -> dict[str, list[dict[str, Any]]]:
    """The summaries of each workload's real runs."""
    flags = [
        f"--prefill={layout.prefill}",
        f"--decode={layout.decode}",
        f"--unified={layout.unified}",
        f"--split={layout.split}",
    ]
    summaries: dict[str, list[dict[str, Any]]] = {name: [] for name in workloads}
    with trial_cluster(model, flags) as cluster, sending_to(Endpoint(cluster.url)) as (runner, _):
        for _ in range(runs):
            for name, workload in workloads.items():
                result = runner(workload, lambda _: None)
                summaries[name].append(summarize(result.run, SLO()))
    return summaries


def check_errors(figure: str, predictions: Sequence[Prediction]) -> bool:
    """Prints the figure's errors. Returns whether their mean meets the target."""
    errors = [abs(prediction.error) for prediction in predictions]
    spreads = [prediction.spread for prediction in predictions]
    print(
        f"{figure}: mean error {fmean(errors):.1%}, worst {max(errors):.1%}; "
        f"the real runs' range is {fmean(spreads):.1%} of their mean, at worst {max(spreads):.1%}"
    )
    return fmean(errors) <= MOST_MEAN_ERROR


def main(model: str = typer.Argument(DEFAULT_MODEL), runs: int = 3, profile: Path | None = None) -> None:
    if profile:
        step_times = read_profile(profile)
    else:
        step_times = make_profile(model, workers=2, seconds=45, engine=EngineSettings())
    workloads = {name: make_workload(spec, None)[0] for name, spec in SPECS.items()}

    print(f"For each of {', '.join(FIGURES)}: predicted, the real runs, the error against their mean")
    predictions: dict[str, list[Prediction]] = {figure: [] for figure in FIGURES}
    for layout in LAYOUTS:
        real = measure(model, layout, workloads, runs)
        for name, workload in workloads.items():
            result = Simulation(step_times, layout, SLO()).run(workload)
            simulated = summarize(result.run, SLO())
            cells = [f"{layout.name} ({layout.split}), {name}"]
            for figure in FIGURES:
                prediction = Prediction(simulated[figure], [summary[figure] for summary in real[name]])
                predictions[figure].append(prediction)
                cells.append(str(prediction))
            print(" | ".join(cells), flush=True)

    targets_met = [check_errors(figure, predictions[figure]) for figure in FIGURES]
    if not all(targets_met):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
