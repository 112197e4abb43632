"""Runs servers through their measurements within a deadline, and records each result as it comes."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import json_lines
from harness.server_process import Failure, Server, running
from race.records import Record
from race.servers import version_at
from race.shapes import Shape
from race.traffic import Request, Traffic
from race.workloads import Figures, Workload

_WORKLOAD_LIMIT_S = 60.0  # each takes under 15 s on an H100, so this only ends a hang
_PROBE_LIMIT_S = 10.0
_MOST_STARTS = 3
_PROBE = Request(16, 1, {})


@dataclass
class Course:
    """One command's race of one shape on one card."""

    card: str
    shape_name: str
    shape: Shape
    file: Path  # of figures; the logs go beside it
    traffic: Traffic
    complete: bool = field(default=True, init=False)  # nothing failed, and nothing was left out

    def record(self, part: str, name: str, figures: Figures, setting: str = "") -> None:
        json_lines.append(self.file, Record(self.card, self.shape_name, part, name, figures, setting))
        values = [f"{key} {_format(value)}" for key, value in figures.items()]
        print(f"{part} {name}: {', '.join(values)}", flush=True)

    def run_workloads(
        self,
        part: str,
        server: Server,
        workloads: Mapping[str, Workload],
        deadline_s: float,
        *,
        quantization: str | None = None,
    ) -> None:
        """A server that a workload leaves dead or stuck is started again for the rest."""
        shape = replace(self.shape, quantization=quantization)
        waiting = dict(workloads)
        reason = "the server keeps failing"
        for _ in range(_MOST_STARTS):
            try:
                with self._serving(part, server, deadline_s) as url:
                    self._run_until_stuck(part, server, url, shape, waiting, deadline_s)
            except Failure as failure:
                reason = f"the server did not start: {failure}"
                break
            if not waiting:
                return
        self._give_up(part, list(waiting), reason, deadline_s)

    def time_warm_start(self, part: str, server: Server, deadline_s: float) -> None:
        """From the launch to the first token. If this command has not yet run here, a first start fills its caches."""
        try:
            if not self._started_marker(server).exists():
                self._time_start(part, server, deadline_s)
            self.record(part, "start", {"start_s": self._time_start(part, server, deadline_s)}, server.setting)
        except Failure as failure:
            self._give_up(part, ["start"], str(failure), deadline_s)

    @contextlib.contextmanager
    def _serving(self, part: str, server: Server, deadline_s: float) -> Iterator[str]:
        """Yields the server's URL once it has given a token."""
        if time.monotonic() > deadline_s:
            raise Failure("there was no time to start it")
        with running(server, self._log(part), deadline_s) as url:
            self.traffic.send(url, [_PROBE], deadline_s)
            self._started_marker(server).touch()
            yield url

    def _time_start(self, part: str, server: Server, deadline_s: float) -> float:
        launched_at_s = time.monotonic()
        with self._serving(part, server, deadline_s):
            return time.monotonic() - launched_at_s

    def _run_until_stuck(
        self, part: str, server: Server, url: str, shape: Shape, waiting: dict[str, Workload], deadline_s: float
    ) -> None:
        """Takes from `waiting` each workload that it tries."""
        version = version_at(url)
        setting = f"{server.setting} (version {version})" if version else server.setting
        while waiting and time.monotonic() < deadline_s:
            name = next(iter(waiting))
            workload = waiting.pop(name)
            limit_s = min(deadline_s, time.monotonic() + _WORKLOAD_LIMIT_S)
            send = functools.partial(self.traffic.send, url, deadline_s=limit_s)
            try:
                self.record(part, name, workload.measure(send, shape), setting)
            except Failure as failure:
                self._give_up(part, [name], str(failure), deadline_s)
                if not self._answers(url, deadline_s):
                    return

    def _answers(self, url: str, deadline_s: float) -> bool:
        try:
            self.traffic.send(url, [_PROBE], min(deadline_s, time.monotonic() + _PROBE_LIMIT_S))
        except Failure:
            return False
        return True

    def _give_up(self, part: str, names: Sequence[str], reason: str, deadline_s: float) -> None:
        """A lack of time is not recorded, so that an earlier run's figure stands."""
        self.complete = False
        if time.monotonic() >= deadline_s:
            print(f"{part} {', '.join(names)}: left out, as the time ran out ({reason})", flush=True)
            return
        error = f"{reason}; see {self._log(part)}"
        print(f"{part} {', '.join(names)}: FAILED: {error}", flush=True)
        for name in names:
            json_lines.append(self.file, Record(self.card, self.shape_name, part, name, error=error))

    def _log(self, part: str) -> Path:
        return self.file.parent / f"{part}.log"

    def _started_marker(self, server: Server) -> Path:
        digest = hashlib.sha256(repr(server.command).encode()).hexdigest()
        return self.file.parent / f".started-{digest[:16]}"


def _format(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.5g}"
