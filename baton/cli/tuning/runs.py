"""What `bench` and `simulate` have in common: one run or a search over rates, its progress, and its report."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.cli.tuning.files import write_output
from baton.cli.tuning.interrupts import saving
from baton.cli.tuning.settings import RunSettings
from pool_tuner.report.results import ATTAINMENT, Outcome, Run, summarize
from pool_tuner.report.tables import as_table, latency_rows, total_lines
from pool_tuner.report.terminal import make_console, number, plain
from pool_tuner.search.rate_search import highest_rate
from pool_tuner.workloads.scenarios import LeftOut, WorkloadSpec
from pool_tuner.workloads.workload import Workload
from serving_core.errors import SetupError
from serving_core.slo import SLO

_SLOWEST, _FASTEST = 1 / 16, 1024  # times the first rate of a search
_LIFETIMES = 5  # of a request, that the arrivals should last


@dataclass(frozen=True)
class Result:
    run: Run
    notes: list[str] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # for the JSON
    interrupted: bool = False  # by Ctrl-C, so that `run` has only the requests that had ended


WorkloadRunner = Callable[[Workload, Callable[[Outcome], object]], Result]


def with_progress(runner: WorkloadRunner, workload: Workload) -> Result:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(f"{number(workload.rate)}/s" if workload.rate else "Requests", total=workload.requests)
        return runner(workload, lambda outcome: bar.advance(task))


def run_and_report(
    runner: WorkloadRunner, workload: Workload, recipe: WorkloadSpec, left_out: LeftOut, targets: SLO, how: RunSettings
) -> dict[str, Any]:
    """After a Ctrl-C it reports what was measured, and then raises `KeyboardInterrupt`."""
    console, search = make_console(soft_wrap=True), dict[str, Any]()
    for note in left_out.notes():
        console.print(plain(note))
    try:
        if how.find_rate:
            workload, result, search = _find_rate(runner, workload, targets, console)
        else:
            result = with_progress(runner, workload)
    except KeyboardInterrupt:
        console.print("Stopped before any result, so nothing is saved.")
        raise
    with saving():
        figures = _figures(result, workload, recipe, left_out, targets) | search
        console.print(plain("\n".join(total_lines(figures))), end="\n\n")
        console.print(as_table(latency_rows(figures)))
        for note in result.notes:
            console.print(plain(note))
        if how.json:
            write_output(how.json, json.dumps(figures, indent=2))
    if result.interrupted:
        raise KeyboardInterrupt
    return figures


def _figures(
    result: Result, workload: Workload, recipe: WorkloadSpec, left_out: LeftOut, targets: SLO
) -> dict[str, Any]:
    return {
        "date": datetime.now().astimezone().strftime("%Y%m%d-%H%M%S"),
        "num_prompts": workload.requests,
        "request_rate": workload.rate or "inf",
        "burstiness": recipe.burstiness,
        "max_concurrency": workload.concurrency,
        **summarize(result.run, targets),
        "too_long": left_out.too_long,
        "empty_rows": len(left_out.empty_lines),
        **result.extras,
        "interrupted": result.interrupted,
        "notes": [*left_out.notes(), *result.notes],
    }


def _find_rate(
    runner: WorkloadRunner, workload: Workload, targets: SLO, console: Console
) -> tuple[Workload, Result, dict[str, Any]]:
    if not (start := workload.rate) or workload.concurrency:
        raise SetupError(
            "--find-rate needs several requests that come at a rate: not all at once, nor a --concurrency. Give --rate."
        )
    results: dict[float, Result] = {}  # of the rates that were run to their end
    cut_short: dict[float, Result] = {}

    def passes(rate: float) -> bool:
        result = with_progress(runner, workload.at_rate(rate))
        if result.interrupted:
            cut_short[rate] = result
            raise KeyboardInterrupt
        results[rate] = result
        share = result.run.attainment(targets)
        console.print(f"At {number(rate)} requests/s, {share:.1%} meet the targets.")
        return share >= ATTAINMENT

    interrupted = False
    try:
        best = highest_rate(passes, start, least=_SLOWEST * start, most=_FASTEST * start)
    except KeyboardInterrupt:
        if not results and not cut_short:
            raise
        interrupted = True
        best = max((rate for rate, each in results.items() if each.run.attainment(targets) >= ATTAINMENT), default=0.0)
    rate = best or min(results or cut_short)
    result = replace((results or cut_short)[rate], interrupted=interrupted)
    if interrupted:
        so_far = f"The highest rate to pass so far is {number(best)} requests/s" if best else "No rate has passed yet"
        result.notes.append(f"Ctrl-C stopped the search. {so_far}.")
    elif not best:
        result.notes.append("No rate that was tried meets the targets. These are the figures of the lowest.")
    else:
        result.notes.append(
            f"The highest rate at which {ATTAINMENT:.0%} meet the targets is {number(best)} requests/s."
        )
        done = result.run.completed
        if workload.requests / best < _LIFETIMES * sum(outcome.e2el_s for outcome in done) / len(done):
            result.notes.append("The run is too short for a queue to build, so that is too high. Raise --requests.")
    tried = [{"rate": rate, "attainment": each.run.attainment(targets)} for rate, each in sorted(results.items())]
    return workload.at_rate(rate), result, {"highest_rate": best, "rates_tried": tried}
