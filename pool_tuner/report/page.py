"""The report: one HTML page that loads nothing and runs nothing."""

import io
import textwrap
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pool_tuner.report.advice import Advice
from pool_tuner.report.results import ATTAINMENT, Run, Stages, percentiles
from pool_tuner.report.tables import comparison_rows, ranking_rows
from pool_tuner.report.terminal import number, plain
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import Candidate, Mapper

_SHARES = (0.5, 0.75, 1.0, 1.25, 1.5)  # of a layout's goodput
# Stages and unified workers have the status page's colours.
_STAGE_COLOURS = {"queue": "#e69f00", "prefill": "#2b8fd0", "handoff": "#cc79a7", "decode": "#009e73"}
_COLOURS = {"split": "#d55e00", "unified": "#8064d0", "mixed": "#a08a2c"}
_GREY = "#8a94a0"
_WIDTH_IN = 4.2  # at which the text can be read on a phone. A wide screen has two plots side by side.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "baton",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "savefig.transparent": True,
}


def write_page(advice: Advice, judge: GoodputEvaluator, mapper: Mapper) -> str:
    leaders = list({each.layout.family: each for each in reversed(advice.ranking) if each.simulated}.values())[::-1]
    leaders.sort(key=advice.ranking.index)
    points = [(each.layout, share * (each.goodput or advice.rate)) for each in leaders for share in _SHARES]
    results = dict(zip(points, mapper(judge.simulate_at, points), strict=True))
    curves = [[(rate, share) for (at, rate), (_, share) in results.items() if at == each.layout] for each in leaders]
    runs = [results[each.layout, each.goodput or advice.rate][0].run for each in leaders]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        plots = {
            "Goodput by ratio": _by_ratio(advice, leaders),
            "Attainment by rate": _by_rate(leaders, curves),
            "Time to first token": _latency("ttft", advice.targets.ttft_s, leaders, runs),
            "Time per output token": _latency("tpot", advice.targets.tpot_s, leaders, runs),
            "Gap between tokens": _latency("itl", None, leaders, runs),
            "A request's mean time by stage": _by_stage(leaders, runs),
        }
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    verified = advice.verified
    # A phone shows only the first columns, so the figures come before the limits.
    ranking = [[name, goodput, ceiling, *limits] for name, *limits, goodput, ceiling in ranking_rows(advice.ranking)]
    return jinja2.Template(
        template, autoescape=True, finalize=lambda v: v if hasattr(v, "__html__") else plain(v)
    ).render(
        advice=advice,
        number=number,
        plots=plots,
        ranking=ranking,
        comparison=verified and comparison_rows(verified.predicted, verified.measured),
    )


def _by_ratio(advice: Advice, leaders: Sequence[Candidate]) -> str:
    figure, axes = _figure()
    ratios = sorted((c for c in advice.ranking if c.layout.is_plain_ratio), key=lambda c: c.layout.prefill)
    counts = [each.layout.prefill for each in ratios]
    colours = [(_COLOURS["split"], 1 if each.simulated else 0.35) for each in ratios]
    axes.bar(counts, [each.goodput for each in ratios], color=colours or None, label="--split always, default limits")
    axes.plot(counts, [each.ceiling for each in ratios], "_", color=_GREY, markersize=14, label="its ceiling")
    for each in leaders:
        axes.axhline(each.goodput, color=_COLOURS[each.layout.family], ls="--", label=f"tuned: {each.layout.name}")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    workers = max(counts, default=0) + 1
    axes.set(xlabel=f"prefill workers, of {workers}", ylabel="requests/s", xlim=(0.3, max(workers, 2) - 0.3))
    axes.set_ylim(bottom=0)
    return _svg(figure, axes)


def _by_rate(leaders: Sequence[Candidate], curves: Sequence[Sequence[tuple[float, float]]]) -> str:
    figure, axes = _figure()
    for each, curve in zip(leaders, curves, strict=True):
        axes.plot(*zip(*curve, strict=True), "o-", color=_COLOURS[each.layout.family], label=each.layout.name)
        axes.axvline(each.goodput, color=_COLOURS[each.layout.family], ls="--", lw=1)
    axes.axhline(ATTAINMENT, color=_GREY, ls=":", label="needed")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="requests/s", ylabel="requests that meet the targets", ylim=(0, 1.03))
    return _svg(figure, axes)


def _latency(name: str, target_s: float | None, leaders: Sequence[Candidate], runs: Sequence[Run]) -> str:
    figure, axes = _figure()
    points = list(np.linspace(0, 99.5, 100))
    for each, run in zip(leaders, runs, strict=True):
        values, weights = run.latencies_ms(name)
        if len(values):
            colour = _COLOURS[each.layout.family]
            axes.plot(percentiles(values, weights, points), points, color=colour, label=each.layout.name)
    if target_s and 1e3 * target_s < 3 * axes.get_xlim()[1]:
        axes.axvline(1e3 * target_s, color=_GREY, ls=":", label="target")
    axes.set(xlabel=f"{name.upper()}, ms", ylabel="percentile", xlim=0, ylim=(0, 100))
    return _svg(figure, axes)


def _by_stage(leaders: Sequence[Candidate], runs: Sequence[Run]) -> str:
    figure, axes = _figure(height_in=1.5 + 0.7 * len(leaders))
    means = np.array([run.mean_stages() or [0] * len(Stages._fields) for run in runs])
    names = [each.layout.name.replace(" + ", "\n+ ") for each in leaders]
    for index, stage in enumerate(Stages._fields):
        axes.barh(names, means[:, index], left=means[:, :index].sum(axis=1), color=_STAGE_COLOURS[stage], label=stage)
    axes.invert_yaxis()
    axes.set_xlabel("seconds")
    return _svg(figure, axes, legend_columns=2)


def _figure(height_in: float = 3.8) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH_IN, height_in), layout="constrained")
    return figure, figure.subplots()


def _svg(figure: Figure, axes: Axes, legend_columns: int = 1) -> str:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        labels = [textwrap.fill(label, 44) for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
