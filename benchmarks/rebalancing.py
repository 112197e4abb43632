"""Rebalancing against every fixed ratio, in simulation: 16 workers, `--split always`, traffic that changes its shape.

python benchmarks/rebalancing.py PROFILE

Long prompts with short answers come for a while, and then the reverse, each at 70% of what its own best ratio could
keep up with. The rebalancer starts from 8 + 8. It exits with 1 if that has under 1.3 times the best fixed ratio's
goodput.
"""

from dataclasses import replace
from pathlib import Path

import typer

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import read_profile
from pool_tuner.report.results import summarize
from pool_tuner.search.throughput_bound import throughput_bound_of
from pool_tuner.simulation.cluster import Simulation
from pool_tuner.workloads.scenarios import WorkloadSpec, make_workload
from pool_tuner.workloads.workload import PromptSegment, Session, Turn, Workload
from proxy.routing.rebalancer import RebalancePolicy
from serving_core.slo import SLO

WORKERS, LOAD = 16, 0.7
SHAPES = (
    WorkloadSpec(input_len=512, output_len=16, length_spread=0.5),
    WorkloadSpec(input_len=32, output_len=320, length_spread=0.5),
)
RATIOS = [Layout(prefill, WORKERS - prefill, 0, "always") for prefill in range(1, WORKERS)]


def main(path: Path, phase_s: float = 300, slo_ttft: float = 4000, slo_tpot: float = 100) -> None:
    profile, targets, sessions = read_profile(path), SLO(slo_ttft / 1e3, slo_tpot / 1e3), list[Session]()
    for phase, shape in enumerate(SHAPES):
        request = make_workload(shape, None)[0].mean_work()
        rate = LOAD * max(throughput_bound_of(ratio, profile, request, targets.tpot_s).rate for ratio in RATIOS)
        print(f"{shape.input_len} in and {shape.output_len} out, at {rate:.1f} requests/s")
        for session in make_workload(replace(shape, rate=rate, requests=round(rate * phase_s)), None)[0].sessions:
            (call,), name = session.turns, 2 * len(sessions)
            own = Turn((PromptSegment(name, call.input_len),), PromptSegment(name + 1, call.output_len))
            sessions.append(Session(phase * phase_s + session.at_s, (own,)))

    def goodput(layout: Layout, policy: RebalancePolicy | None = None) -> float:
        """Over the time that requests came for, so that a ratio is not also charged for working off its queue."""
        result = Simulation(profile, layout, targets, policy).run(Workload(tuple(sessions)))
        share = summarize(result.run, targets)["attainment"]
        sizes = ", ".join(f"{prefill}+{decode} from {at_s:.0f} s" for at_s, prefill, decode in result.pools)
        print(f"{sizes}: {share:.1%} meet the targets", flush=True)
        return float(share * len(sessions) / (len(SHAPES) * phase_s))

    fixed, moving = max(map(goodput, RATIOS)), goodput(RATIOS[WORKERS // 2 - 1], RebalancePolicy(moves=True))
    print(
        f"Goodput: {moving:.2f} requests/s with rebalancing, {fixed:.2f} at the best fixed ratio: {moving / fixed:.2f}x"
    )
    if moving < 1.3 * fixed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
