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
from pool_tuner.profiling.profile import Profile, read_profile
from pool_tuner.report.results import summarize
from pool_tuner.search.throughput_bound import throughput_bound_of
from pool_tuner.simulation.cluster import Simulation
from pool_tuner.workloads.scenarios import WorkloadSpec, make_workload
from pool_tuner.workloads.workload import PromptSegment, Session, Turn, Workload
from proxy.routing.rebalancer import RebalancePolicy
from serving_core.slo import SLO

WORKERS = 16
LOAD = 0.7
LEAST_GAIN = 1.3
PHASES = [
    WorkloadSpec(input_len=512, output_len=16, length_spread=0.5),
    WorkloadSpec(input_len=32, output_len=320, length_spread=0.5),
]


def split_layout(prefill: int) -> Layout:
    return Layout(prefill=prefill, decode=WORKERS - prefill, split="always")


FIXED_LAYOUTS = [split_layout(prefill) for prefill in range(1, WORKERS)]


def highest_rate(spec: WorkloadSpec, profile: Profile, slo: SLO) -> float:
    """The requests a second that the best ratio for this traffic could keep up with."""
    workload, _ = make_workload(spec, None)
    work = workload.mean_work()
    return max(throughput_bound_of(layout, profile, work, slo.tpot_s).rate for layout in FIXED_LAYOUTS)


def changing_workload(profile: Profile, slo: SLO, phase_s: float) -> Workload:
    sessions: list[Session] = []
    for phase, spec in enumerate(PHASES):
        rate = LOAD * highest_rate(spec, profile, slo)
        print(f"{spec.input_len} in and {spec.output_len} out, at {rate:.1f} requests/s")
        workload, _ = make_workload(replace(spec, rate=rate, requests=round(rate * phase_s)), None)
        for session in workload.sessions:
            [turn] = session.turns
            # Each phase names its segments from the start, so they get new names and share no prefix.
            name = 2 * len(sessions)
            prompt = PromptSegment(name, turn.input_len)
            answer = PromptSegment(name + 1, turn.output_len)
            sessions.append(Session(phase * phase_s + session.at_s, (Turn((prompt,), answer),)))
    return Workload(tuple(sessions))


def main(path: Path, phase_s: float = 300, slo_ttft: float = 4000, slo_tpot: float = 100) -> None:
    profile = read_profile(path)
    slo = SLO(ttft_s=slo_ttft / 1e3, tpot_s=slo_tpot / 1e3)
    workload = changing_workload(profile, slo, phase_s)

    def goodput(layout: Layout, policy: RebalancePolicy | None = None) -> float:
        """Over the time that requests came for, so that a ratio is not also charged for working off its queue."""
        result = Simulation(profile, layout, slo, policy).run(workload)
        attainment = summarize(result.run, slo)["attainment"]
        sizes = [f"{prefill}+{decode} from {at_s:.0f} s" for at_s, prefill, decode in result.pools]
        print(f"{', '.join(sizes)}: {attainment:.1%} meet the targets", flush=True)
        return attainment * len(workload.sessions) / (len(PHASES) * phase_s)

    fixed = max(goodput(layout) for layout in FIXED_LAYOUTS)
    rebalanced = goodput(split_layout(WORKERS // 2), RebalancePolicy(moves=True))
    print(
        f"Goodput: {rebalanced:.2f} requests/s with rebalancing, "
        f"{fixed:.2f} at the best fixed ratio: {rebalanced / fixed:.2f}x"
    )
    if rebalanced < LEAST_GAIN * fixed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
