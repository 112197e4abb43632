"""How well `baton simulate` predicts `baton bench`, on workloads that the profile has not seen.

python benchmarks/prediction.py [MODEL] [--runs N] [--profile FILE]

The rates suit the default model on two cores. It exits with 1 if a figure's mean error is over 10%.
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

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
from serving_core.slo import SLO

FIGURES = ("median_ttft_ms", "median_tpot_ms", "output_throughput")
LAYOUTS = (Layout(1, 1, 0, "always"), Layout(1, 1, 0, "auto"), Layout(unified=2))
RECIPES = {
    "long prompts": WorkloadSpec(input_len=384, output_len=48, length_spread=0.5, rate=0.45, requests=20),
    "long answers": WorkloadSpec(input_len=48, output_len=160, length_spread=0.5, rate=0.9, requests=32),
    "chat": WorkloadSpec("chat", 48, 48, 0.5, prefix_len=256, prefixes=2, rate=1.0, requests=32),
    "bursts": WorkloadSpec(
        "shared-prefix", 640, 64, 0.5, prefix_len=512, prefixes=2, rate=0.8, burstiness=0.5, requests=30
    ),
}


def main(model: str = typer.Argument(DEFAULT_MODEL), runs: int = 3, profile: Path | None = None) -> None:
    timed = read_profile(profile) if profile else make_profile(model, 2, 45, EngineSettings())
    targets, errors, spreads = SLO(), defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    workloads = {name: make_workload(recipe, None)[0] for name, recipe in RECIPES.items()}
    print("For each of", ", ".join(FIGURES) + ": predicted, the real runs, the error against their mean")
    for layout in LAYOUTS:
        flags = [f"--{name}={getattr(layout, name)}" for name in ("prefill", "decode", "unified", "split")]
        with trial_cluster(model, flags) as cluster, sending_to(Endpoint(cluster.url)) as (runner, _):
            real = [{name: runner(each, id).run for name, each in workloads.items()} for _ in range(runs)]
        for name, workload in workloads.items():
            predicted, cells = summarize(Simulation(timed, layout, targets).run(workload).run, targets), []
            for figure in FIGURES:
                values = [summarize(run[name], targets)[figure] for run in real]
                errors[figure].append(predicted[figure] / fmean(values) - 1)
                spreads[figure].append((max(values) - min(values)) / fmean(values))
                cells.append(f"{number(predicted[figure])}, {' '.join(map(number, values))}, {errors[figure][-1]:+.0%}")
            print(f"{layout.name} ({layout.split}), {name} |", " | ".join(cells), flush=True)
    for figure in FIGURES:
        sizes = list(map(abs, errors[figure]))
        print(f"{figure}: mean error {fmean(sizes):.1%}, worst {max(sizes):.1%}; ", end="")
        print(
            f"the real runs' range is {fmean(spreads[figure]):.1%} of their mean, at worst {max(spreads[figure]):.1%}"
        )
    if any(fmean(map(abs, errors[figure])) > 0.1 for figure in FIGURES):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
