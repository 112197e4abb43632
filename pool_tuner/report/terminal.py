"""Printing in which what a model, a server or a file wrote stays text."""

import re
import sys

from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object) -> str:
    return _CONTROL_CHARACTERS.sub("", str(text))


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def make_console(*, soft_wrap: bool = False) -> Console:
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=soft_wrap, width=width)
