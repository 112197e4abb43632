"""Writes the flag tables of docs/cli.md from the settings. Run it as `make docs`.

The page marks the place of each table with the commands that it is for:

    <!-- flags: up proxy -->
    <!-- end of flags -->

The table lists the flags that those commands have in common. A flag that several tables could list goes in the one
for the most commands, so a table for one command has only what is left.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from typer.core import TyperGroup, TyperOption

from baton.cli.main import app

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"

_TABLE = re.compile(r"<!-- flags: (?P<commands>[a-z -]+) -->\n.*?<!-- end of flags -->", re.DOTALL)
_PLACEHOLDERS = {int: "N", float: "X", Path: "FILE"}
_FLAG_IN_TEXT = re.compile(r"--[a-z][a-z0-9-]*")

Commands = tuple[str, ...]


@dataclass(frozen=True)
class Row:
    """One flag, as the Markdown cells of its table row."""

    usage: str
    default: str
    meaning: str


def fill_tables(page: str, cli: typer.Typer) -> str:
    """The page, with each marked table written afresh."""
    places = [_commands_of(match) for match in _TABLE.finditer(page)]
    tables = _assign_rows(places, _rows_by_command(cli))

    def write_table(match: re.Match[str]) -> str:
        commands = _commands_of(match)
        return _format_table(commands, tables[commands])

    return _TABLE.sub(write_table, page)


def _commands_of(match: re.Match[str]) -> Commands:
    return tuple(match["commands"].split())


def _rows_by_command(cli: typer.Typer) -> dict[str, list[Row]]:
    group = typer.main.get_command(cli)
    assert isinstance(group, TyperGroup)
    return {
        name: [_row(option) for option in command.params if isinstance(option, TyperOption)]
        for name, command in group.commands.items()
    }


def _assign_rows(places: list[Commands], rows_by_command: dict[str, list[Row]]) -> dict[Commands, list[Row]]:
    """Give each flag of each command to exactly one table."""
    unlisted = dict(rows_by_command)
    tables = {}
    for commands in sorted(places, key=len, reverse=True):
        first, *others = commands
        shared = [row for row in unlisted[first] if all(row in unlisted[other] for other in others)]
        tables[commands] = shared
        for command in commands:
            unlisted[command] = [row for row in unlisted[command] if row not in shared]

    for command, rows in unlisted.items():
        if rows:
            raise ValueError(f"No table lists {rows[0].usage} of `baton {command}`. Add <!-- flags: {command} -->.")
    return tables


def _row(option: TyperOption) -> Row:
    usage = option.opts[0]
    if not option.is_flag:
        usage += " " + _placeholder(option)
    return Row(usage=f"`{usage}`", default=_default(option), meaning=_as_markdown(option.help or ""))


def _placeholder(option: TyperOption) -> str:
    if option.metavar:
        return option.metavar
    value_type = option.type_descriptor.annotation
    if get_origin(value_type) is list:
        (value_type,) = get_args(value_type)
    if get_origin(value_type) is Literal:
        return r"\|".join(get_args(value_type))
    return _PLACEHOLDERS.get(value_type, "TEXT")


def _default(option: TyperOption) -> str:
    if option.required:
        return "required"
    if isinstance(option.show_default, str):
        return _as_markdown(option.show_default)
    if option.is_flag:
        return "on" if option.default else "off"
    if option.default is None:
        return "none"
    if isinstance(option.default, str):
        return f"`{option.default}`"
    return f"{option.default:g}"


def _as_markdown(text: str) -> str:
    """Help is written for a terminal, where `<`, `|` and `*` are plain characters."""
    escaped = re.sub(r"[<|*]", r"\\\g<0>", text)
    return _FLAG_IN_TEXT.sub(r"`\g<0>`", escaped)


def _format_table(commands: Commands, rows: list[Row]) -> str:
    lines = [f"<!-- flags: {' '.join(commands)} -->"]
    if rows:
        names = ", ".join(f"`{command}`" for command in commands)
        lines.append(f"| Flag of {names} | Default | Meaning |")
        lines.append("| --- | --- | --- |")
        lines.extend(f"| {row.usage} | {row.default} | {row.meaning} |" for row in rows)
    lines.append("<!-- end of flags -->")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(fill_tables(PAGE.read_text(), app))
