"""Prints every server's figures, and the lead of each of Baton's layouts over the best peer."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from compare.servers import is_baton, is_four_bit
from compare.turns import Record
from compare.workloads import LOWEST_RATE_TRIED

# One figure's values, by server and then by round.
Values = Mapping[str, Mapping[int, float]]


@dataclass(frozen=True)
class Figure:
    """A column of the report."""

    key: str
    title: str
    higher_is_better: bool
    decimals: int = 0

    def best(self, values: Iterable[float]) -> float:
        return max(values) if self.higher_is_better else min(values)

    def format(self, value: float) -> str:
        if value == 0:  # only a goodput can be
            return f"under {LOWEST_RATE_TRIED}"
        return f"{value:,.{self.decimals}f}"


FIGURES = [
    Figure("single_tok_s", "Single, tokens/s", higher_is_better=True),
    Figure("batch_tok_s", "Batch, tokens/s", higher_is_better=True),
    Figure("mixed_p99_itl_ms", "Mixed p99 ITL, ms", higher_is_better=False),
    Figure("mixed_ttft_ms", "Mixed TTFT, ms", higher_is_better=False),
    Figure("chat_ttft_ms", "Chat TTFT, ms", higher_is_better=False),
    Figure("goodput_req_s", "Goodput, requests/s", higher_is_better=True, decimals=2),
]


def print_report(records: Sequence[Record]) -> None:
    """The tables are Markdown, ready for docs/performance.md."""
    console = Console(width=200, highlight=False, markup=False, soft_wrap=True)
    machines = sorted({record.machine for record in records})
    console.print(f"\nOn {' and '.join(machines)}. Each figure is the median of its rounds.")
    console.print(_figures_table(records))
    console.print(
        "Baton's lead over each round's best peer with weights as wide: the median, and the range of the rounds."
    )
    console.print("Above 1, Baton is better, whether the figure is a rate or a time.")
    sixteen_bit = [record for record in records if not is_four_bit(record.server)]
    four_bit = [record for record in records if is_four_bit(record.server)]
    for alike in (sixteen_bit, four_bit):
        if alike:
            console.print(_leads_table(alike))
    for server, setting in dict.fromkeys((record.server, record.setting) for record in records):
        console.print(f"{server}: {setting}")
    for record in records:
        if record.error:
            console.print(f"{record.turn} FAILED: {record.error}")


def leads(figure: Figure, layout: str, values: Values) -> list[float]:
    """How many times better the layout was than the best peer, in each round.

    A round that lacks one of the peers is left out, since that one may have been the best.
    So is a round in which either side had no measurable goodput.
    """
    peers = _peers(values)
    ratios = []
    for round_number, ours in values.get(layout, {}).items():
        if not peers or any(round_number not in values[peer] for peer in peers):
            continue
        theirs = figure.best(values[peer][round_number] for peer in peers)
        if ours and theirs:
            ratios.append(ours / theirs if figure.higher_is_better else theirs / ours)
    return ratios


def _figures_table(records: Sequence[Record]) -> Table:
    table = Table("Server", *(figure.title for figure in FIGURES), box=box.MARKDOWN)
    medians_by_figure = {figure: _medians(_values(figure, records)) for figure in FIGURES}
    for server in _servers(records):
        cells = []
        for figure, medians in medians_by_figure.items():
            cells.append(figure.format(medians[server]) if server in medians else "")
        table.add_row(server, *cells)
    return table


def _leads_table(records: Sequence[Record]) -> Table:
    layouts = [server for server in _servers(records) if is_baton(server)]
    table = Table("Figure", "Best peer", *layouts, box=box.MARKDOWN)
    for figure in FIGURES:
        values = _values(figure, records)
        if values:
            cells = [_describe_leads(leads(figure, layout, values)) for layout in layouts]
            table.add_row(figure.title, _best_peer(figure, values), *cells)
    return table


def _describe_leads(ratios: Sequence[float]) -> str:
    if not ratios:
        return ""
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}x (1 round)"
    spread = f"{min(ratios):.2f}-{max(ratios):.2f} in {len(ratios)} rounds"
    return f"{statistics.median(ratios):.2f}x ({spread})"


def _best_peer(figure: Figure, values: Values) -> str:
    medians = _medians({peer: values[peer] for peer in _peers(values)})
    if not any(medians.values()):
        return "none"
    best = figure.best(medians.values())
    return next(peer for peer, median in medians.items() if median == best)


def _values(figure: Figure, records: Sequence[Record]) -> Values:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for record in records:
        if figure.key in record.figures:
            values[record.server][record.round] = record.figures[figure.key]
    return dict(values)


def _medians(values: Values) -> dict[str, float]:
    return {server: statistics.median(by_round.values()) for server, by_round in values.items()}


def _peers(values: Values) -> list[str]:
    return [server for server in values if not is_baton(server)]


def _servers(records: Sequence[Record]) -> list[str]:
    """The peers first, and otherwise in the order that they ran."""
    return sorted(dict.fromkeys(record.server for record in records), key=is_baton)
