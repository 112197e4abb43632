"""Printing to the terminal, such that what a model, a server or a file wrote stays plain text."""

import re
import sys

from rich.console import Console

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: object) -> str:
    """The text without the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub("", str(text))


def number(value: float | None) -> str:
    """Three significant digits, or a whole number from 100 up."""
    if value is None:
        return "-"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def count_of(count: int, noun: str) -> str:
    """As in "1 request" and "1,200 requests"."""
    return f"{count:,} {noun}s" if count > 1 else f"{count} {noun}"


def make_console(*, soft_wrap: bool = False) -> Console:
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=soft_wrap, width=width)
