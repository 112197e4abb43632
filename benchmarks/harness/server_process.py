"""Runs a server of any kind on a free loopback port, and leaves no process of it behind."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from baton.launch.supervisor import tied_to_parent

STOP_S = 6.0  # the longest that ending a server takes
BATON_READY_TEXT = "Ready in "
VLLM_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}

_POLL_S = 0.05
_ERROR_CHARS = 300
_ERROR_LINE = re.compile(r"\berror: .*|\b\w*(Error|Exception): .*")


class Failure(Exception):
    """A server or a measurement failed, for the reason given."""


@dataclass(frozen=True)
class Server:
    """How to start a server. The command lacks only the port."""

    command: Sequence[str]
    env: Mapping[str, str]
    setting: str  # for the report: all that differs from the server's defaults
    ready_text: str = ""  # in its output once all its workers serve, if it is healthy before that


def clean_environment() -> dict[str, str]:
    """This process's environment, without the settings of the user's own cluster."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # bytecode is one of the caches that a warm start has
    env["PYTHONUNBUFFERED"] = "1"
    return env


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(server: Server, log: Path, deadline_s: float) -> Iterator[str]:
    """Yields the server's URL once it is healthy. Its output is added to `log`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with log.open("ab") as output:
        log_start = output.tell()
        process = subprocess.Popen(
            tied_to_parent([*server.command, "--port", str(port)]),
            env=server.env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )

    def output_so_far() -> str:
        return log.read_bytes()[log_start:].decode(errors="replace")

    try:
        with httpx.Client(base_url=url, timeout=1, trust_env=False) as client:
            while not (server.ready_text in output_so_far() and is_healthy(client)):
                if process.poll() is not None:
                    raise Failure(f"it exited at start-up with {_first_error(output_so_far())!r}")
                if time.monotonic() > deadline_s:
                    raise Failure("it was not ready in time")
                time.sleep(_POLL_S)
        yield url
    finally:
        _stop(process)


def is_healthy(client: httpx.Client) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def _first_error(output: str) -> str:
    """The first, since the later errors of a server with several processes only say that one of them died."""
    lines = output.strip().splitlines()
    for line in lines:
        error = _ERROR_LINE.search(line)
        if error and "WARNING" not in line:
            return error[0][:_ERROR_CHARS]
    return lines[-1][:_ERROR_CHARS] if lines else "no output"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Returns when the whole family has gone, and with it its GPU memory."""
    family = []
    with contextlib.suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_S / 2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:  # some may have left the group
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    give_up_s = time.monotonic() + STOP_S / 2
    while any(map(_is_alive, family)) and time.monotonic() < give_up_s:
        time.sleep(_POLL_S)


def _is_alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie until process 1 reaps it, which in a container may be never."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
