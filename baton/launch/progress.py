"""Shows how far workers have got with their weights: as bars on a terminal, and otherwise as a few log lines.

A worker reports to the logger `PROGRESS`, whose handler shows that or, under `baton up`, passes it to the parent.
"""

import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Protocol

import rich.progress
from rich.console import Console

from model_engine.loading.progress import Progress

log = logging.getLogger(__name__)

PROGRESS = logging.getLogger("start_progress")
TO_PARENT = "_BATON_PROGRESS_TO_PARENT"  # set in a worker whose standard error `baton up` reads

_MIN_LINE_INTERVAL_S = 10.0


def report(progress: Progress) -> None:
    PROGRESS.info(progress.stage, extra={"progress": progress})


class Display(Protocol):
    """Shows the progress of some workers, by name."""

    def show(self, name: str, progress: Progress) -> None: ...

    def wait(self, name: str, stage: str) -> None:
        """Show a stage whose length is not known."""

    def remove(self, name: str) -> None: ...

    def close(self) -> None: ...


def open_display(console: Console, log_format: str) -> Display:
    interactive = console.file.isatty() and not console.is_dumb_terminal
    return Bars(console) if interactive and log_format != "json" else Lines()


class Bars:
    """A bar for each worker. They leave the terminal as it was."""

    def __init__(self, console: Console) -> None:
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=24),
            rich.progress.TextColumn("{task.fields[amount]}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=sys.stderr.isatty(),
        )

    def show(self, name: str, progress: Progress) -> None:
        self._set(name, progress.stage, progress.total_bytes, progress.done_bytes, _format_amount(progress))

    def wait(self, name: str, stage: str) -> None:
        self._set(name, stage, None, 0, "")

    def remove(self, name: str) -> None:
        if name in self._tasks:
            self._bars.refresh()
            self._bars.remove_task(self._tasks.pop(name))
        if not self._tasks:
            self.close()

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def _set(self, name: str, stage: str, total: int | None, completed: int, amount: str) -> None:
        """Without a `total`, the bar pulses."""
        if not self._tasks:
            self._bars.start()
            self._bars.console.show_cursor()  # a process that is killed could not show it again
        if name not in self._tasks:
            self._tasks[name] = self._bars.add_task(name, amount="")
        (task,) = (task for task in self._bars.tasks if task.id == self._tasks[name])
        task.total = total  # `update` takes None for no change
        self._bars.update(task.id, description=f"{name}: {stage}", completed=completed, amount=amount)


class Lines:
    """At most a log line for each quarter of a stage, and none for a stage that is quick."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By worker and stage: when the last line was logged, or the stage began, and the quarter that it told of.
        self._last: dict[tuple[str, str], tuple[float, int | None]] = {}

    def show(self, name: str, progress: Progress) -> None:
        now = self._clock()
        quarter = 4 * progress.done_bytes // max(1, progress.total_bytes)
        last_time, last_quarter = self._last.setdefault((name, progress.stage), (now, None))
        if quarter != last_quarter and now - last_time >= _MIN_LINE_INTERVAL_S:
            self._last[name, progress.stage] = now, quarter
            log.info("%s: %s, %s", name, progress.stage, _format_amount(progress))

    def wait(self, name: str, stage: str) -> None:
        """Nothing is logged, as there is no amount to give."""

    def remove(self, name: str) -> None:
        """Logged lines stay."""

    def close(self) -> None:
        """Logged lines stay."""


def show_own_progress(name: str, log_format: str, *, quiet: bool) -> None:
    """Send this worker's progress to `baton up`, or else show it here. Call it once."""
    PROGRESS.propagate = False
    PROGRESS.setLevel(logging.INFO)
    if TO_PARENT in os.environ:
        PROGRESS.addHandler(_ToParent())
    elif not quiet:
        display = open_display(Console(stderr=True), log_format)
        PROGRESS.addHandler(_ToDisplay(name, display))


class _ToParent(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return _progress_of(record).as_line()


class _ToDisplay(logging.Handler):
    def __init__(self, name: str, display: Display) -> None:
        super().__init__()
        self._worker = name
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        progress = _progress_of(record)
        self._display.show(self._worker, progress)
        if progress.done_bytes >= progress.total_bytes:
            self._display.remove(self._worker)

    def close(self) -> None:
        self._display.close()
        super().close()


def _progress_of(record: logging.LogRecord) -> Progress:
    progress: Progress = record.__dict__["progress"]
    return progress


def _format_amount(progress: Progress) -> str:
    return f"{progress.done_bytes / 1e9:,.2f} of {progress.total_bytes / 1e9:,.2f} GB"
