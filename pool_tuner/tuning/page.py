"""The report: one HTML page that loads nothing and runs nothing."""

import io
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pool_tuner.results import ATTAINMENT, Run, Stages, percentiles
from pool_tuner.tables import comparison_rows, ranking_rows
from pool_tuner.terminal import number, plain
from pool_tuner.tuning.advice import Advice
from pool_tuner.tuning.judge import Judge
from pool_tuner.tuning.search import Candidate, Mapper

_SHARES = (0.5, 0.75, 1.0, 1.25, 1.5)  # of a layout's goodput
_COLOURS = {"split": "#0072b2", "unified": "#d55e00", "mixed": "#009e73"}
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "baton", "axes.spines.top": False, "axes.spines.right": False}


def write_page(advice: Advice, judge: Judge, mapper: Mapper) -> str:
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
            "Latency, each layout at its own goodput": _latencies(advice, leaders, runs),
            "A request's mean time by stage, likewise": _by_stage(leaders, runs),
        }
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    verified = advice.verified
    return jinja2.Template(
        template, autoescape=True, finalize=lambda v: v if hasattr(v, "__html__") else plain(v)
    ).render(
        advice=advice,
        number=number,
        plots=plots,
        ranking=ranking_rows(advice.ranking),
        comparison=verified and comparison_rows(verified.predicted, verified.measured),
    )


def _by_ratio(advice: Advice, leaders: Sequence[Candidate]) -> str:
    figure, (axes,) = _figure(1)
    ratios = sorted((c for c in advice.ranking if c.layout.is_plain_ratio), key=lambda c: c.layout.prefill)
    counts = [each.layout.prefill for each in ratios]
    colours = [_COLOURS["split"] if each.simulated else "#b3d5e8" for each in ratios]
    axes.bar(counts, [each.goodput for each in ratios], color=colours, label="--split always, default limits")
    axes.plot(counts, [each.ceiling for each in ratios], "_", color="#444", markersize=14, label="its ceiling")
    for each in leaders:
        axes.axhline(each.goodput, color=_COLOURS[each.layout.family], ls="--", label=f"tuned: {each.layout.name}")
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    workers = max(counts, default=0) + 1
    axes.set(xlabel=f"prefill workers, of {workers}", ylabel="requests/s", xlim=(0.3, max(workers, 2) - 0.3))
    axes.set_ylim(bottom=0)
    return _svg(figure, axes)


def _by_rate(leaders: Sequence[Candidate], curves: Sequence[Sequence[tuple[float, float]]]) -> str:
    figure, (axes,) = _figure(1)
    for each, curve in zip(leaders, curves, strict=True):
        axes.plot(*zip(*curve, strict=True), "o-", color=_COLOURS[each.layout.family], label=each.layout.name)
        axes.axvline(each.goodput, color=_COLOURS[each.layout.family], ls="--", lw=1)
    axes.axhline(ATTAINMENT, color="#444", ls=":", label="needed")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="requests/s", ylabel="requests that meet the targets", ylim=(0, 1.03))
    return _svg(figure, axes)


def _latencies(advice: Advice, leaders: Sequence[Candidate], runs: Sequence[Run]) -> str:
    figure, panels = _figure(3)
    points, targets = list(np.linspace(0, 99.5, 100)), {"ttft": advice.targets.ttft_s, "tpot": advice.targets.gap_s}
    for axes, name in zip(panels, ("ttft", "tpot", "itl"), strict=True):
        for each, run in zip(leaders, runs, strict=True):
            if len((sampled := run.latencies_ms(name))[0]):
                colour = _COLOURS[each.layout.family]
                axes.plot(percentiles(*sampled, points), points, color=colour, label=each.layout.name)
        if name in targets and 1e3 * targets[name] < 3 * axes.get_xlim()[1]:
            axes.axvline(1e3 * targets[name], color="#444", ls=":", label="target")
        axes.set(xlabel=f"{name.upper()}, ms", xlim=0, ylim=(0, 100))
    panels[0].set_ylabel("percentile")
    return _svg(figure, panels[0])


def _by_stage(leaders: Sequence[Candidate], runs: Sequence[Run]) -> str:
    figure, (axes,) = _figure(1, height=1.3 + 0.4 * len(leaders))
    means = np.array([run.mean_stages() or [0] * len(Stages._fields) for run in runs])
    names, colours = [each.layout.name for each in leaders], ("#999999", "#56b4e9", "#cc79a7", "#e69f00")
    for index, (stage, colour) in enumerate(zip(Stages._fields, colours, strict=True)):
        axes.barh(names, means[:, index], left=means[:, :index].sum(axis=1), color=colour, label=stage)
    axes.invert_yaxis()
    axes.set_xlabel("seconds")
    return _svg(figure, axes)


def _figure(panels: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure((8.5, height), layout="constrained")
    return figure, list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])


def _svg(figure: Figure, labelled: Axes) -> str:
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]
