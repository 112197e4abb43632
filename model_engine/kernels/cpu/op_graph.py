"""Records passes as arrays of ops and replays them on the thread pool, much as a CUDA graph does.

After a pass, the weights have pushed Python out of every cache, and the pool's threads have gone to
sleep. So the passes of one step are joined into one array where they can be.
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
class _Segment:
    """Consecutive ops with no Python between them."""

    ops: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)  # the ops hold only addresses; this keeps them valid
    scratch_bytes: int = 0
    callback: Pass | None = None  # called after the ops
    # For each sequence of segments that has been queued before this one, all of their ops as one array.
    joined: dict[tuple["_Segment", ...], NDArray[Any]] = field(default_factory=dict)


class OpGraph:
    """Runs ops at once, or records them while a pass is captured."""

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._recording: list[_Segment] | None = None
        self._queued: list[tuple[_Segment, int]] = []  # each with its number of rows
        self._deferring = False

    def issue(self, kind: int, rows: int, scratch_bytes: int, fields: dict[str, Any]) -> None:
        """Record an op, or outside `capture` run it now. A tensor among the `fields` gives its address."""
        segment = self._recording[-1] if self._recording else _Segment()
        record = np.zeros(1, OP)
        record["kind"] = kind
        for name, value in fields.items():
            if isinstance(value, Tensor):
                segment.tensors.append(value)
                record[name] = value.data_ptr()
            elif value is not None:
                record[name] = value
        segment.ops.append(record[0])
        segment.scratch_bytes = max(segment.scratch_bytes, scratch_bytes)
        if not self._recording:
            self.flush()
            self._pool.run(record, [rows], scratch_bytes)

    def host_callback(self, callback: Pass, rows: int) -> None:
        if self._recording:
            self._recording[-1].callback = callback
            self._recording.append(_Segment())
        else:
            self.flush()
            callback(rows)

    def capture(self, issue_ops: Pass, max_rows: int) -> Pass:
        segments = [_Segment()]
        self._recording = segments
        try:
            issue_ops(max_rows)
        finally:
            self._recording = None

        def replay(rows: int) -> None:
            assert rows <= max_rows
            for segment in segments:
                self._queued.append((segment, rows))
                if segment.callback:
                    self.flush()
                    segment.callback(rows)
                elif not self._deferring:
                    self.flush()

        return replay

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
            self.flush()
        finally:
            self._deferring = False
            self._queued = []

    def flush(self) -> None:
        """Run the queued segments."""
        if not self._queued:
            return
        segments, row_counts = zip(*self._queued, strict=True)
        self._queued = []
        earlier = segments[:-1]
        joined = segments[-1].joined
        if earlier not in joined:
            joined[earlier] = _join(segments)
        self._pool.run(joined[earlier], row_counts, max(segment.scratch_bytes for segment in segments))


def _join(segments: tuple[_Segment, ...]) -> NDArray[Any]:
    ops = np.array([op for segment in segments for op in segment.ops], OP)
    ops["pass_index"] = [index for index, segment in enumerate(segments) for _ in segment.ops]
    return ops
