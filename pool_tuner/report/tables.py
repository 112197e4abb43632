"""Results as rows of text, a header first."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.table import Table

from pool_tuner.report.results import LATENCIES
from pool_tuner.report.terminal import number, plain
from pool_tuner.search.layout_search import Candidate

Rows = list[list[str]]

_KINDS = ("mean", "median", "p90", "p99")
_COMPARED = {
    "Requests that meet the targets, %": "attainment",
    "Median TTFT, ms": "median_ttft_ms",
    "p90 TTFT, ms": "p90_ttft_ms",
    "Median TPOT, ms": "median_tpot_ms",
    "p90 TPOT, ms": "p90_tpot_ms",
    "Output tokens/s": "output_throughput",
    "Failed requests": "failed",
}


def as_table(rows: Rows, *, words: int = 1) -> Table:
    """The first `words` columns are text, and the rest numbers."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(rows[0]):
        table.add_column(name, justify="left" if index < words else "right")
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    return table


def latency_rows(figures: Mapping[str, Any]) -> Rows:
    rows = [[name.upper(), *(number(figures[f"{kind}_{name}_ms"]) for kind in _KINDS)] for name in LATENCIES]
    return [["ms", *_KINDS], *rows]


def total_lines(figures: Mapping[str, Any]) -> list[str]:
    shown = {name: number(value) for name, value in figures.items() if isinstance(value, int | float)}
    lines = [
        "Requests    {completed} completed and {failed} failed, in {duration} s",
        "Tokens      {total_input_tokens} in, of which {total_cached_tokens} cached; {total_output_tokens} out",
        "Throughput  {request_throughput} requests/s; {output_throughput} output tokens/s",
        "Goodput     {request_goodput} requests/s; {share} meet TTFT {slo_ttft_ms} ms and TPOT {slo_tpot_ms} ms",
    ]
    lines = [line.format(**shown, share=f"{figures['attainment']:.1%}") for line in lines]
    if stages := figures["mean_stage_ms"]:
        lines.append("Mean stage  " + ", ".join(f"{name} {number(ms)} ms" for name, ms in stages.items()))
    return lines + [f"Failed      {count:,} x {error}" for error, count in list(figures["failures"].items())[:5]]


def ranking_rows(ranking: Sequence[Candidate]) -> Rows:
    rows = [["layout", "split", "budget", "batch", "mixed", "goodput/s", "ceiling/s"]]
    for each in ranking:
        layout = each.layout
        limits = [
            str(limit or "-") for limit in (layout.max_batch_tokens, layout.max_batch_size, layout.max_mixed_tokens)
        ]
        goodput = ("" if each.simulated else "about ") + number(each.goodput)
        rows.append([layout.name, layout.split if layout.prefill else "-", *limits, goodput, number(each.ceiling)])
    return rows


def comparison_rows(predicted: Mapping[str, Any], measured: Mapping[str, Any]) -> Rows:
    rows = [["", "predicted", "measured", "error"]]
    for name, key in _COMPARED.items():
        ours, real = (100 * side[key] if key == "attainment" else side[key] for side in (predicted, measured))
        rows.append([name, number(ours), number(real), f"{ours / real - 1:+.0%}" if ours and real else "-"])
    return rows
