"""`baton simulate`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from baton import settings
from baton.cli.tuning.files import check_outputs, read_recipe
from baton.cli.tuning.profile import KEPT_SETTINGS
from baton.cli.tuning.runs import Result, run_and_report
from baton.cli.tuning.settings import HardwareSettings, RunSettings, SimulatedLimits, WorkloadSettings
from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile, read_profile
from pool_tuner.report.results import Outcome
from pool_tuner.report.terminal import make_console, plain
from pool_tuner.simulation.cluster import Simulation
from pool_tuner.workloads.scenarios import make_workload
from pool_tuner.workloads.workload import Workload
from serving_core.errors import SetupError
from serving_core.sharding import ParallelConfig

_MOST_WORKERS = 4096


def run_simulate(
    path: Path,
    counts: settings.WorkerCounts,
    degrees: settings.Degrees,
    limits: SimulatedLimits,
    hardware: HardwareSettings,
    load: WorkloadSettings,
    routing: settings.RoutingSettings,
    how: RunSettings,
) -> None:
    check_outputs([how.json], [path, load.trace])
    if sum(count or 0 for count in dataclasses.astuple(counts)) > _MOST_WORKERS:
        raise SetupError(f"At most {_MOST_WORKERS:,} workers can be simulated.")
    profile, recipe, roles = _on(hardware, _read(path)), read_recipe(load), counts.roles()
    if set(roles) <= {"prefill"}:
        raise SetupError("Nothing here could decode. Add --decode 1 or --unified 1.")
    prefill, decode, unified = roles.count("prefill"), roles.count("decode"), roles.count("unified")
    layout = Layout(prefill, decode, unified, routing.split, **dataclasses.asdict(limits))
    if decode and unified and degrees.of("decode") != degrees.of("unified"):
        raise SetupError("Decode and unified workers are simulated at one degree. Give both the same.")
    # With no degree given, it is the profile's first.
    usual = {profile.degree} | ({ParallelConfig()} - set(profile.degrees))
    given = degrees.of("prefill"), degrees.of("decode" if decode else "unified")
    first, second = (None if each in usual else each for each in given)
    layout = dataclasses.replace(layout, prefill_degree=first, decode_degree=second)
    workload, left_out = make_workload(
        recipe, min(layout.worker_profile(role, profile).sizes.max_request_tokens for role in set(roles))
    )

    def runner(workload: Workload, watch: Callable[[Outcome], object]) -> Result:
        policy, most = routing.rebalancing(), routing.max_in_flight
        result = Simulation(profile, layout, routing.targets(), policy, max_in_flight=most).run(workload, watch)
        notes = ["Busy: " + ", ".join(f"{pool} {share:.0%}" for pool, share in result.busy.items())]
        notes[0] += f". Preemptions: {result.preemptions:,}."
        if routing.rebalance:
            moves = [f"{prefill}:{decode} from {at_s:,.0f} s" for at_s, prefill, decode in result.pools]
            notes.append(f"Prefill:decode was {', '.join(moves[:12])}{', ...' * (len(moves) > 12)}.")
        extras = {"model_id": profile.model, "busy": result.busy, "preemptions": result.preemptions}
        return Result(result.run, notes, extras | {"pools": result.pools})

    make_console(soft_wrap=True).print(plain(f"Simulating {layout.name}, with {profile.describe()}."))
    run_and_report(runner, workload, recipe, left_out, routing.targets(), how)


def _read(path: Path) -> Profile:
    profile = read_profile(path)
    if unknown := sorted(profile.settings.keys() - KEPT_SETTINGS):
        raise SetupError(f"The profile {str(path)!r} has the setting {unknown[0][:80]!r}, which a profile cannot have.")
    return profile


def _on(hardware: HardwareSettings, profile: Profile) -> Profile:
    if blocks := hardware.kv_blocks:
        profile = profile.changed(lambda each: {"sizes": each.sizes.model_copy(update={"blocks": blocks})})
        profile = profile.model_copy(update={"settings": profile.settings | {"kv_blocks": blocks}})
    return profile.with_link(hardware.link_gbps) if hardware.link_gbps else profile
