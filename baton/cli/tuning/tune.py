"""`baton simulate` and `baton tune`: the commands that work from a profile."""

import contextlib
import dataclasses
import math
from pathlib import Path

from rich.console import Console

from baton import settings
from baton.cli.tuning.bench import sending_to
from baton.cli.tuning.files import check_outputs, read_recipe, write_output
from baton.cli.tuning.interrupts import saving
from baton.cli.tuning.profile import KEPT_SETTINGS, make_profile
from baton.cli.tuning.runs import with_progress
from baton.cli.tuning.settings import HardwareSettings, TuneSettings, WorkloadSettings
from baton.cli.tuning.trial_cluster import trial_cluster
from baton.hardware import cpu as machine
from baton.hardware.gpus import count_elsewhere
from pool_tuner.bench.endpoint import Endpoint
from pool_tuner.profiling.profile import Profile, read_profile
from pool_tuner.report.advice import Advice, Verified, advise
from pool_tuner.report.results import ATTAINMENT, summarize
from pool_tuner.report.tables import as_table, comparison_rows, ranking_rows
from pool_tuner.report.terminal import make_console, number, plain
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import Mapper, Search, make_judge, processes, wanted_requests
from pool_tuner.simulation.cluster import Simulation
from pool_tuner.workloads.scenarios import describe_workload, make_workload
from pool_tuner.workloads.subsample import sample
from pool_tuner.workloads.workload import Workload
from serving_core.errors import SetupError

_PROFILE_S = 30.0
_INVENTED = 2000  # requests of a scenario, for `tune` to sample from
_MOST_WORKERS, _MOST_PROCESSES = 4096, 16
_SHOWN = 24  # of the ranking
_KEY = (
    "budget, batch and mixed are --max-batch-tokens, --max-batch-size and --max-mixed-tokens; a dash is the default.\n"
    "ceiling is the rate that perfectly even traffic could reach."
)


def run_tune(
    model: str | None,
    how: TuneSettings,
    hardware: HardwareSettings,
    load: WorkloadSettings,
    aim: settings.TargetSettings,
) -> None:
    check_outputs([how.json, how.report], [how.profile, load.trace])
    if load.concurrency or load.scenario in ("latency", "throughput") or load.rate == math.inf:
        raise SetupError(
            "`tune` looks for a rate, so it takes no --concurrency, and no requests all at once or singly."
        )
    console, recipe, targets = make_console(soft_wrap=True), read_recipe(load), aim.targets()
    if how.profile:
        profile = _read(how.profile)
        if model and profile.model not in (model, str(Path(model).resolve())):
            raise SetupError(f"The profile is of {profile.model!r}, not of {model!r}. Leave one of the two out.")
    else:
        engine = settings.engine_from_environment()
        profile = make_profile(model or settings.DEFAULT_MODEL, how.workers, _PROFILE_S, engine)
    profile, requests = _on(hardware, profile), None if recipe.trace else max(_INVENTED, load.requests or 0)
    if how.workers < profile.degree.ranks:
        raise SetupError(
            f"--workers counts devices, and a worker of this profile has {profile.degree.ranks}. Raise it."
        )
    whole, left_out = make_workload(dataclasses.replace(recipe, requests=requests), profile.sizes.max_request_tokens)
    even = not recipe.trace and recipe.burstiness >= 1
    judge, notes = make_judge(profile, whole, targets, how.workers, load.requests, even=even), left_out.notes()

    with contextlib.ExitStack() as helpers:
        mapper = helpers.enter_context(processes(min(machine.default_threads(machine.usable_cores()), _MOST_PROCESSES)))
        search = Search(judge, how.workers, mapper, how.time_limit)
        try:
            with console.status("Searching") as status:
                ranking = search.run(status.update)
        except KeyboardInterrupt:
            console.print("Stopped before any layout was simulated, so nothing is saved.")
            raise
        if search.interrupted:
            helpers.close()  # they are still busy with the search
            mapper = map

        advice = None
        try:
            with saving():
                advice = advise(profile, judge, ranking, mapper)
                if search.cut_short:
                    splitting = f"Of the layouts that there was time for: {advice.splitting}"
                    advice = dataclasses.replace(advice, splitting=splitting)
                offered = whole.rate if load.rate or (recipe.trace and recipe.trace.timed) else None
                notes += _on_the_search(search, judge, wanted_requests(profile, whole, targets, how.workers))
                notes += _on_deploying(advice, offered, how.workers)
                workload = describe_workload(recipe, whole, load.trace)
                advice = dataclasses.replace(advice, notes=notes, workload=workload, interrupted=search.interrupted)
                _print(advice, console)
            if how.verify and not advice.interrupted:
                advice = _verify(advice, whole, how.verify_seconds, console)
        finally:  # a real run that fails or is stopped does not lose the search
            if advice:
                with saving():
                    _save(advice, how, judge, mapper, console)
    if advice.interrupted:
        raise KeyboardInterrupt


def _on_the_search(search: Search, judge: GoodputEvaluator, wanted: int) -> list[str]:
    notes = []
    if search.interrupted:
        notes.append("Ctrl-C stopped the search, so a better layout may be missing.")
    elif search.cut_short:
        notes.append("The search was cut short, so a better layout may be missing. Raise --time-limit.")
    if wanted > 2 * judge.workload.requests:
        notes.append(
            f"Each run had {judge.workload.requests:,} requests, too few to fill this cluster for long, so goodput "
            f"may be too high. --requests {wanted} with a longer --time-limit would settle it."
        )
    return notes


def _on_deploying(advice: Advice, offered: float | None, devices: int) -> list[str]:
    notes = []
    if offered and advice.best.goodput:
        layout = advice.layout_for(offered)
        needed = layout.devices(advice.profile)
        scaled = f"would take {needed:,} device{'s' * (needed > 1)} ({layout.name}) at this goodput a worker"
        check = " Fewer absorb bursts less well, so tune for that number too." * (needed < devices)
        notes.append(f"The workload's own rate, {number(offered)} requests/s, {scaled}.{check}")
    if advice.profile.settings.get("load_format") == "dummy":
        notes.append("The profile timed random weights. The commands load real ones, so the model must have them.")
    return notes


def _save(advice: Advice, how: TuneSettings, judge: GoodputEvaluator, mapper: Mapper, console: Console) -> None:
    if how.json:
        write_output(how.json, advice.as_json())
    if how.report:
        from pool_tuner.report.page import write_page

        with console.status("Drawing the report"):
            write_output(how.report, write_page(advice, judge, mapper))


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


def _print(advice: Advice, console: Console) -> None:
    console.print(plain(f"Simulated with {advice.profile.describe()}."))
    console.print(plain(advice.workload), end="\n\n")
    console.print(as_table(ranking_rows(advice.ranking[:_SHOWN]), words=2))
    if len(advice.ranking) > _SHOWN:
        console.print(f"... and {len(advice.ranking) - _SHOWN} more, which --json and --report have.")
    console.print(_KEY)
    for paragraph in ([advice.splitting, advice.bottleneck, *advice.notes], [advice.up_line(), advice.compose_line()]):
        console.print(plain("\n" + "\n".join(paragraph)))


def _verify(advice: Advice, whole: Workload, seconds: float, console: Console) -> Advice:
    profile, layout, rate = advice.profile, advice.best.layout, advice.best.goodput
    if obstacle := _obstacle(profile, layout.devices(profile)) if rate else "no rate meets the targets":
        console.print(note := f"\nNot verified: {obstacle}.")
        return dataclasses.replace(advice, notes=[*advice.notes, note.strip()])
    workload = sample(whole, round(rate * seconds)).at_rate(rate)
    console.print(f"\nRunning {layout.name} for real: {workload.requests:,} requests at {number(rate)} a second.")
    with (
        trial_cluster(profile.model, settings.as_flags(advice.trial_flags())) as cluster,
        sending_to(Endpoint(cluster.url)) as (runner, _),
    ):
        measured = summarize((real := with_progress(runner, workload)).run, advice.targets)
    predicted = summarize(
        Simulation(profile, layout, advice.targets, max_in_flight=len(workload.sessions)).run(workload).run,
        advice.targets,
    )
    console.print(as_table(comparison_rows(predicted, measured)))
    notes = list(real.notes)
    if measured["attainment"] < ATTAINMENT:
        notes.append(
            f"Not confirmed: only {measured['attainment']:.0%} met the targets for real. The proxy and the load "
            "generator also need cores. If they had some, profile again on a quiet machine, or use `bench --find-rate`."
        )
    console.print("\n".join(notes))
    verified = Verified(rate, predicted, measured)
    return dataclasses.replace(advice, notes=[*advice.notes, *notes], verified=verified, interrupted=real.interrupted)


def _obstacle(profile: Profile, workers: int) -> str | None:
    if profile.device == "cpu":
        needed, here, unit = workers * profile.threads, machine.default_threads(machine.usable_cores()), "cores"
    else:
        needed, here, unit = workers, count_elsewhere()[0], "GPUs"
    return f"it needs {needed} {unit}, and this machine has {here}" if needed > here else None
