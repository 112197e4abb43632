"""Starts child processes, restarts those that die, and stops them."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from model_engine.loading.progress import Progress, parse_line
from serving_core.errors import SetupError

log = logging.getLogger(__name__)

ERROR_PREFIX = "error: "  # starts the one line that a Baton process prints when it cannot start

_DIE_WITH_PARENT = str(Path(__file__).with_name("die_with_parent.py"))
_MAX_LINE_BYTES = 1 << 24
_STOP_S = 8.0  # for a child that has no work left to exit
_STEADY_S = 30.0  # a child that dies sooner than this after a restart waits longer for the next
_MAX_BACKOFF_S = 30.0


def error_line(message: str) -> str:
    return ERROR_PREFIX + " ".join(message.splitlines())


def worker_command(role: str, model: str, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-P", "-m", "baton", role, *flags, "--", model]


def tied_to_parent(command: Sequence[str]) -> list[str]:
    """The same command, but on Linux it dies with this process."""
    return [sys.executable, "-I", "-S", _DIE_WITH_PARENT, str(os.getpid()), *command]


class Child:
    """A process that is restarted when it dies."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None, stdin: bytes = b""
    ) -> None:
        self.name = name
        self.command = command
        self.env = env
        self.passed_sockets: Sequence[socket.socket] = ()  # for its next run. They are closed here once it has them.
        self.has_been_ready = False
        self.progress: Progress | None = None  # the last that it reported
        self._stdin = stdin
        self._process: asyncio.subprocess.Process | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def mark_ready(self) -> None:
        """From now on its death means a restart, and not a failed start-up."""
        self.has_been_ready = True

    def kill(self) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def supervise(self, stop_now: asyncio.Event, drain_s: float = 0.0) -> None:
        """Keep the child running until cancelled, and then stop it. Raises `SetupError` if it never got ready.

        It may take `drain_s` to finish its work, unless `stop_now` is set.
        """
        backoff_s = 0.0
        try:
            while True:
                started_at = time.monotonic()
                cause = await self._run_once()
                if not self.has_been_ready:
                    raise SetupError(cause)
                was_steady = time.monotonic() - started_at > _STEADY_S
                backoff_s = 0.0 if was_steady else min(2 * backoff_s + 0.5, _MAX_BACKOFF_S)
                log.warning("%s Restarting it.", cause)
                await asyncio.sleep(backoff_s)
        finally:
            await self._stop(stop_now, drain_s if self.has_been_ready else 0.0)

    async def _run_once(self) -> str:
        """Run the process to its end, and say why it ended."""
        # In a session of its own, Ctrl-C reaches it only through us, after the proxy has finished its answers.
        process = await asyncio.create_subprocess_exec(
            *tied_to_parent(self.command),
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
            limit=_MAX_LINE_BYTES,
            pass_fds=[each.fileno() for each in self.passed_sockets],
        )
        self._process = process
        for each in self.passed_sockets:
            each.close()
        assert process.stdin and process.stderr
        process.stdin.write(self._stdin)
        process.stdin.close()
        error = await self._relay_stderr(process.stderr)
        status = await process.wait()
        if status == -signal.SIGKILL:
            return f"The {self.name} was killed, perhaps by the system for lack of memory."
        return error or f"The {self.name} exited with status {status}."

    async def _relay_stderr(self, stderr: asyncio.StreamReader) -> str | None:
        """Print the child's log lines, and keep its progress reports. Returns its error message, if it gave one."""
        error = None
        async for raw_line in stderr:
            line = raw_line.decode(errors="replace").rstrip()
            progress = parse_line(line)
            if line.startswith(ERROR_PREFIX):
                error = line.removeprefix(ERROR_PREFIX)
            elif progress:
                self.progress = progress
            else:
                print(line, file=sys.stderr)
        return error

    async def _stop(self, stop_now: asyncio.Event, drain_s: float) -> None:
        """Send SIGTERM, and SIGKILL once the time is up or `stop_now` is set."""
        process = self._process
        if process is None or process.returncode is not None:
            return
        waits = [asyncio.ensure_future(process.wait()), asyncio.ensure_future(stop_now.wait())]
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            await asyncio.wait(waits, timeout=drain_s + _STOP_S, return_when=asyncio.FIRST_COMPLETED)
            if process.returncode is None:
                process.kill()
        for wait in waits:
            wait.cancel()
        await process.wait()
