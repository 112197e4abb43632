"""The command lines of the two servers, and a run of one that leaves no process behind."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from baton.launch.supervisor import tethered
from race.traffic import MODEL_NAME, Failure

STOP_S = 6.0  # the longest that ending a server takes
_POLL_S = 0.05
_ERROR_CHARS = 300
_SHARED_FLAGS = ["--load-format=dummy", f"--served-model-name={MODEL_NAME}", "--host=127.0.0.1"]
_VLLM_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_BUNDLED_VLLM = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}  # the bundle has neither library
_ERROR_LINE = re.compile(r"\berror: .*|\b\w*(Error|Exception): .*")


@dataclass(frozen=True)
class Server:
    """How to start a server. The command lacks only the port."""

    command: Sequence[str]
    env: Mapping[str, str]
    setting: str  # for the report: all that differs from the server's defaults
    ready_text: str = ""  # in its output once all its workers serve, if it is healthy before that


def baton(model: Path, flags: Sequence[str]) -> Server:
    command = [sys.executable, "-m", "baton", "up", str(model), *_SHARED_FLAGS, *flags]
    return Server(command, _environment(), shlex.join(["baton", "up", *flags]), ready_text="Ready in ")


def vllm(model: Path, flags: Sequence[str], python: str | None) -> Server:
    """From `python` if it is named, else from the GPU bundle if that has it, else from this Python."""
    env = _environment() | _VLLM_ON_LOOPBACK
    bundled = None if python else os.environ.get("GPU_BUNDLE_VLLM")
    stated = []
    if bundled:
        env["PYTHONPATH"] = os.pathsep.join([bundled, env["PYTHONPATH"]])
        env |= _BUNDLED_VLLM
        stated = [f"{name}={value}" for name, value in _BUNDLED_VLLM.items()]
    elif python:
        env.pop("PYTHONPATH", None)
    python = python or sys.executable
    env["PATH"] = os.pathsep.join([str(Path(python).parent), env["PATH"]])  # its compilers look for ninja there
    flags = ["--disable-uvicorn-access-log", *flags]
    command = [python, "-m", "vllm.entrypoints.cli.main", "serve", str(model), *_SHARED_FLAGS, *flags]
    return Server(command, env, shlex.join([*stated, "vllm", "serve", *flags]))


@contextlib.contextmanager
def running(server: Server, log: Path, deadline_s: float) -> Iterator[str]:
    """Yields the server's URL once it is healthy. Its output is added to `log`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with log.open("ab") as output:
        log_start = output.tell()
        process = subprocess.Popen(
            tethered([*server.command, f"--port={port}"]),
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
            while not (server.ready_text in output_so_far() and _is_healthy(client)):
                if process.poll() is not None:
                    raise Failure(f"it exited at start-up with {_first_error(output_so_far())!r}")
                if time.monotonic() > deadline_s:
                    raise Failure("it was not ready in time")
                time.sleep(_POLL_S)
        yield url
    finally:
        _stop(process)


def version_at(url: str) -> str:
    """Empty if the server does not tell it."""
    with contextlib.suppress(httpx.HTTPError):
        return httpx.get(f"{url}/version", timeout=1, trust_env=False).raise_for_status().json()["version"]
    return ""


def _environment() -> dict[str, str]:
    """Without the settings of the user's own cluster, and with one GPU."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # bytecode is one of the caches that a warm start has
    env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env["PYTHONUNBUFFERED"] = "1"
    return env


def _is_healthy(client: httpx.Client) -> bool:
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
