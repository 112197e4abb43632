"""Records ops into programs, and gives those to the team.

After a pass, the weights have pushed Python out of every cache, and the helpers have gone to sleep. So the passes of
one step run as one program where they can.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model_engine.kernels.cpu.op import OP
from model_engine.kernels.cpu.thread_pool import ThreadPool
from model_engine.kernels.interface import Pass


@dataclass(eq=False)
class _Run:
    """Ops with no Python between them."""

    ops: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # the ops hold only addresses; this keeps them valid
    scratch_bytes: int = 0
    then: Pass | None = None
    joined: dict[tuple["_Run", ...], NDArray[Any]] = field(default_factory=dict)  # its ops, after those of other runs


class OpGraph:
    def __init__(self, team: ThreadPool) -> None:
        self._team = team
        self._recording: list[_Run] | None = None
        self._due: list[tuple[_Run, int]] = []  # each with its rows
        self._puts_off = False

    def issue(self, kind: int, rows: int, scratch_bytes: int, fields: dict[str, Any]) -> None:
        """Record an op, or outside `capture` run it now."""
        run, record = self._recording[-1] if self._recording else _Run(), np.zeros(1, OP)
        record["kind"] = kind
        for name, value in fields.items():
            if isinstance(value, Tensor):
                run.tensors.append(value)
                record[name] = value.data_ptr()
            elif value is not None:
                record[name] = value
        run.ops.append(record[0])
        run.scratch_bytes = max(run.scratch_bytes, scratch_bytes)
        if not self._recording:
            self.flush()
            self._team.run(record, rows, scratch_bytes)

    def host_callback(self, call: Pass, rows: int) -> None:
        if self._recording:
            self._recording[-1].then = call
            self._recording.append(_Run())
        else:
            self.flush()
            call(rows)

    def capture(self, issue_all: Pass, max_rows: int) -> Pass:
        runs = self._recording = [_Run()]
        try:
            issue_all(max_rows)
        finally:
            self._recording = None

        def replay(rows: int) -> None:
            assert rows <= max_rows
            for run in runs:
                self._due.append((run, rows))
                if run.then or not self._puts_off:
                    self.flush()
                if run.then:
                    run.then(rows)

        return replay

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._puts_off = True
        try:
            yield
            self.flush()
        finally:
            self._puts_off, self._due = False, []

    def flush(self) -> None:
        """Run what has been put off."""
        if not self._due:
            return
        (runs, rows), self._due = zip(*self._due, strict=True), []
        if (ops := runs[-1].joined.get(runs[:-1])) is None:
            ops = runs[-1].joined[runs[:-1]] = _joined(runs)
        self._team.run(ops, rows, max(run.scratch_bytes for run in runs))


def _joined(runs: tuple[_Run, ...]) -> NDArray[Any]:
    ops = np.array([op for run in runs for op in run.ops], OP)
    ops["part"] = [part for part, run in enumerate(runs) for _ in run.ops]
    return ops
