"""The processes that `up` starts, restarts and ends."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_engine.loading.progress import Progress, parse_line
from serving_core.errors import SetupError

log = logging.getLogger(__name__)

ERROR_PREFIX = "error: "  # starts the one line that a Baton process prints when it cannot start

_TETHER = str(Path(__file__).with_name("die_with_parent.py"))
_STOP_S = 8.0  # for one that has no work left
_STEADY_S = 30.0  # a child that dies sooner than this after a restart waits longer for the next
_LONGEST_PAUSE_S = 30.0


def tethered(command: Sequence[str]) -> list[str]:
    """The same command, but on Linux it dies with this process."""
    return [sys.executable, "-I", "-S", _TETHER, str(os.getpid()), *command]


class Child:
    """A process that is restarted when it dies."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None, stdin: bytes = b""
    ) -> None:
        self.name = name
        self.proven = False  # once it has been ready, its death means a restart and not a failed start-up
        self.progress: Progress | None = None  # the last that it reported
        self._command, self._env, self._stdin = command, env, stdin
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    async def supervise(self, hurry: asyncio.Event, work_s: float = 0.0) -> None:
        """Keep the child running until cancelled, then end it. Raises `SetupError` if it never got ready.

        It may take `work_s` to finish its work, unless `hurry` is set.
        """
        pause_s = 0.0
        try:
            while True:
                started_at = time.monotonic()
                cause = await self._run_once()
                if not self.proven:
                    raise SetupError(cause)
                pause_s = 0.0 if time.monotonic() - started_at > _STEADY_S else min(2 * pause_s + 0.5, _LONGEST_PAUSE_S)
                log.warning("%s Restarting it.", cause)
                await asyncio.sleep(pause_s)
        finally:
            await self._stop(hurry, work_s if self.proven else 0.0)

    async def _run_once(self) -> str:
        # In a session of its own, Ctrl-C reaches it only through us, after the proxy has finished its answers.
        process = self._process = await asyncio.create_subprocess_exec(
            *tethered(self._command),
            env=self._env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            limit=1 << 24,
        )
        assert process.stdin and process.stderr
        process.stdin.write(self._stdin)
        process.stdin.close()
        cause = None
        async for raw in process.stderr:
            if (line := raw.decode(errors="replace").rstrip()).startswith(ERROR_PREFIX):
                cause = line.removeprefix(ERROR_PREFIX)
            elif progress := parse_line(line):
                self.progress = progress
            else:
                print(line, file=sys.stderr)
        status = await process.wait()
        if status == -9:
            return f"The {self.name} was killed, perhaps by the system for lack of memory."
        return cause or f"The {self.name} exited with status {status}."

    async def _stop(self, hurry: asyncio.Event, work_s: float) -> None:
        process = self._process
        if process is None or process.returncode is not None:
            return
        ends = [asyncio.ensure_future(process.wait()), asyncio.ensure_future(hurry.wait())]
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            await asyncio.wait(ends, timeout=work_s + _STOP_S, return_when=asyncio.FIRST_COMPLETED)
            if process.returncode is None:
                process.kill()
        for end in ends:
            end.cancel()
        await process.wait()
