import re
from pathlib import Path
from typing import Annotated, Literal

import pytest
import typer

from baton.cli.main import app
from scripts.flag_tables import PAGE, fill_tables

Port = Annotated[int, typer.Option(help="Where to listen.")]

toy = typer.Typer()


@toy.command()
def serve(
    out: Annotated[Path, typer.Option(help="Needs --port, and a|b.")],
    port: Port = 80,
    mode: Annotated[Literal["on", "off"], typer.Option(help="Hide <think> or *.")] = "on",
):
    pass


@toy.command()
def watch(port: Port = 80):
    pass


def place(commands, *lines):
    return "\n".join([f"<!-- flags: {commands} -->", *lines, "<!-- end of flags -->\n"])


def test_the_page_is_current():
    page = PAGE.read_text()
    assert page == fill_tables(page, app), "Run `make docs`."


def test_the_page_names_every_flag_and_no_other():
    commands = typer.main.get_command(app).commands.values()
    flags = {name for command in commands for option in command.params for name in option.opts if name.startswith("--")}
    assert set(re.findall(r"`(--[a-z-]+)", PAGE.read_text())) - {"--help"} == flags


def test_a_shared_flag_is_listed_once_wherever_its_table_stands():
    page = place("serve", "stale") + "Prose.\n" + place("serve watch") + place("watch", "stale")
    own = place(
        "serve",
        "| Flag of `serve` | Default | Meaning |",
        "| --- | --- | --- |",
        r"| `--out FILE` | required | Needs `--port`, and a\|b. |",
        r"| `--mode on\|off` | `on` | Hide \<think> or \*. |",
    )
    shared = place(
        "serve watch",
        "| Flag of `serve`, `watch` | Default | Meaning |",
        "| --- | --- | --- |",
        "| `--port N` | 80 | Where to listen. |",
    )
    assert fill_tables(page, toy) == own + "Prose.\n" + shared + place("watch")


def test_a_flag_without_a_table_is_an_error():
    with pytest.raises(ValueError, match="No table lists `--out FILE` of `baton serve`"):
        fill_tables(place("serve watch"), toy)
