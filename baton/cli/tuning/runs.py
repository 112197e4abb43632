"""What `bench` and `simulate` have in common: one run or a search over rates, its progress bar, and its report."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from statistics import fmean
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.cli.tuning.files import write_output
from baton.cli.tuning.interrupts import defer_ctrl_c
from baton.cli.tuning.settings import RunSettings
from pool_tuner.report.results import ATTAINMENT, Outcome, Run, summarize
from pool_tuner.report.tables import as_table, latency_rows, total_lines
from pool_tuner.report.terminal import make_console, number, plain
from pool_tuner.search.rate_search import highest_rate
from pool_tuner.workloads.scenarios import LeftOut, WorkloadSpec
from pool_tuner.workloads.workload import Workload
from serving_core.errors import SetupError
from serving_core.slo import SLO

# The range of a search, as multiples of its first rate.
_SLOWEST = 1 / 16
_FASTEST = 1024
_MIN_LIFETIMES = 5  # for a queue to build, the arrivals must last this many times a request's latency


@dataclass(frozen=True)
class RunResult:
    """A run, with what else its report should say."""

    run: Run
    notes: list[str] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)  # for the JSON
    interrupted: bool = False  # by Ctrl-C, so that `run` has only the requests that had ended


OnOutcome = Callable[[Outcome], object]
WorkloadRunner = Callable[[Workload, OnOutcome], RunResult]  # a real server, or the simulator


def run_and_report(
    runner: WorkloadRunner,
    workload: Workload,
    spec: WorkloadSpec,
    left_out: LeftOut,
    targets: SLO,
    settings: RunSettings,
) -> dict[str, Any]:
    """Returns the figures. After a Ctrl-C it reports what was measured, and then raises `KeyboardInterrupt`."""
    console = make_console(soft_wrap=True)
    for note in left_out.notes():
        console.print(plain(note))

    search_figures: dict[str, Any] = {}
    try:
        if settings.find_rate:
            workload, result, search_figures = _RateSearch(runner, workload, targets, console).run()
        else:
            result = run_with_progress(runner, workload)
    except KeyboardInterrupt:
        console.print("Stopped before any result, so nothing is saved.")
        raise

    with defer_ctrl_c():
        figures = _figures(result, workload, spec, left_out, targets) | search_figures
        console.print(plain("\n".join(total_lines(figures))), end="\n\n")
        console.print(as_table(latency_rows(figures)))
        for note in result.notes:
            console.print(plain(note))
        if settings.json:
            write_output(settings.json, json.dumps(figures, indent=2))
    if result.interrupted:
        raise KeyboardInterrupt
    return figures


def run_with_progress(runner: WorkloadRunner, workload: Workload) -> RunResult:
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
    with bar:
        task = bar.add_task(f"{number(workload.rate)}/s" if workload.rate else "Requests", total=workload.requests)
        return runner(workload, lambda outcome: bar.advance(task))


def _figures(
    result: RunResult, workload: Workload, spec: WorkloadSpec, left_out: LeftOut, targets: SLO
) -> dict[str, Any]:
    return {
        "date": datetime.now().astimezone().strftime("%Y%m%d-%H%M%S"),
        "num_prompts": workload.requests,
        "request_rate": workload.rate or "inf",
        "burstiness": spec.burstiness,
        "max_concurrency": workload.concurrency,
        **summarize(result.run, targets),
        "too_long": left_out.too_long,
        "empty_rows": len(left_out.empty_lines),
        **result.extras,
        "interrupted": result.interrupted,
        "notes": [*left_out.notes(), *result.notes],
    }


class _RateSearch:
    """--find-rate: runs the workload at one rate after another, to find the highest that meets the targets."""

    def __init__(self, runner: WorkloadRunner, workload: Workload, targets: SLO, console: Console) -> None:
        self._runner = runner
        self._workload = workload
        self._targets = targets
        self._console = console
        self._finished: dict[float, RunResult] = {}  # by rate
        self._unfinished: dict[float, RunResult] = {}  # the run that Ctrl-C stopped, if any

    def run(self) -> tuple[Workload, RunResult, dict[str, Any]]:
        """The workload at the rate to report, its result, and the search's own figures."""
        start = self._workload.rate
        if not start or self._workload.concurrency:
            raise SetupError(
                "--find-rate needs several requests that come at a rate: not all at once, nor a --concurrency. "
                "Give --rate."
            )
        interrupted = False
        try:
            highest_rate(self._passes, start, least=_SLOWEST * start, most=_FASTEST * start)
        except KeyboardInterrupt:
            if not self._finished and not self._unfinished:
                raise
            interrupted = True

        attainments = {rate: result.run.attainment(self._targets) for rate, result in self._finished.items()}
        best = max((rate for rate in attainments if attainments[rate] >= ATTAINMENT), default=0.0)
        results = self._finished or self._unfinished
        reported_rate = best or min(results)
        result = results[reported_rate]
        result = replace(result, notes=result.notes + self._notes(best, interrupted), interrupted=interrupted)
        tried = [{"rate": rate, "attainment": attainments[rate]} for rate in sorted(attainments)]
        return self._workload.at_rate(reported_rate), result, {"highest_rate": best, "rates_tried": tried}

    def _passes(self, rate: float) -> bool:
        result = run_with_progress(self._runner, self._workload.at_rate(rate))
        if result.interrupted:
            self._unfinished[rate] = result
            raise KeyboardInterrupt
        self._finished[rate] = result
        attainment = result.run.attainment(self._targets)
        self._console.print(f"At {number(rate)} requests/s, {attainment:.1%} meet the targets.")
        return attainment >= ATTAINMENT

    def _notes(self, best: float, interrupted: bool) -> list[str]:
        if interrupted and best:
            return [f"Ctrl-C stopped the search. The highest rate to pass so far is {number(best)} requests/s."]
        if interrupted:
            return ["Ctrl-C stopped the search. No rate has passed yet."]
        if not best:
            return ["No rate that was tried meets the targets. These are the figures of the lowest."]
        notes = [f"The highest rate at which {ATTAINMENT:.0%} meet the targets is {number(best)} requests/s."]
        mean_latency_s = fmean(outcome.e2el_s for outcome in self._finished[best].run.completed)
        if self._workload.requests / best < _MIN_LIFETIMES * mean_latency_s:
            notes.append("The run is too short for a queue to build, so that is too high. Raise --requests.")
        return notes
