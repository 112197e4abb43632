"""Starts a Baton cluster for a benchmark, and gives a client for it."""

import contextlib
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from baton.cli.tuning.trial_cluster import trial_cluster
from harness.server_process import free_port, is_healthy
from pool_tuner.bench.sse import json_events


class RedisServer:
    """A Redis on a port of its own, which can be stopped and started again."""

    def __init__(self) -> None:
        self._port = free_port()
        self._password = secrets.token_hex(8)
        self.url = f"redis://:{self._password}@127.0.0.1:{self._port}"
        self.start()

    def start(self) -> None:
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port)]
        command += ["--requirepass", self._password, "--save", "", "--dbfilename", "none.rdb"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def serving(model: Path | str, *flags: str) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Runs `baton up`. Yields a client and the proxy's process, whose children are the workers."""
    with trial_cluster(str(model), flags) as cluster, _client(cluster.url) as client:
        yield client, psutil.Process(cluster.pid)


@contextlib.contextmanager
def serving_with_worker(
    script: str, model: Path | str, *flags: str, proxy_processes: int = 1
) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Like `serving`, but the one worker is `python SCRIPT unified ...`.

    The script patches what it likes, and then calls Baton's `main`.
    """
    redis = RedisServer()
    port = free_port()
    redis_flag = f"--redis={redis.url}"
    proxy_flags = [f"--port={port}", f"--proxy-processes={proxy_processes}", redis_flag]
    proxy = psutil.Popen([sys.executable, "-m", "baton", "proxy", *proxy_flags])
    worker = psutil.Popen([sys.executable, script, "unified", str(model), "--quiet", *flags, redis_flag])
    try:
        with _client(f"http://127.0.0.1:{port}") as client:
            while not is_healthy(client):
                if proxy.poll() is not None or worker.poll() is not None:
                    sys.exit("The proxy or the worker has exited.")
                time.sleep(0.2)
            yield client, proxy
    finally:
        for process in (proxy, worker):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()
        redis.stop()


def is_worker_process() -> bool:
    """Whether `serving_with_worker` started this script."""
    return sys.argv[1:2] == ["unified"]


def pop_flag(name: str) -> str:
    """Takes a script's own `--name=value` out of the arguments, before Baton reads them."""
    flag = next(argument for argument in sys.argv if argument.startswith(f"{name}="))
    sys.argv.remove(flag)
    return flag.removeprefix(f"{name}=")


def list_workers(client: httpx.Client) -> list[dict[str, Any]]:
    return client.get("/cluster").json()["workers"]


def stream_events(client: httpx.Client, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with client.stream("POST", path, json=body) as response:
        yield from json_events(response.raise_for_status().iter_bytes())


def cpu_s(process: psutil.Process, *, with_children: bool = True) -> float:
    """The CPU time so far of all its threads."""
    children = process.children(recursive=True) if with_children else []
    times = [each.cpu_times() for each in (process, *children)]
    return sum(each.user + each.system for each in times)


def memory_bytes(pid: int, field: str) -> int:
    """A field of /proc/PID/status: VmRSS is what is resident now, and VmHWM its peak."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    return 1024 * int(words[words.index(f"{field}:") + 1])


def _client(url: str) -> httpx.Client:
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, timeout=180, limits=limits, trust_env=False)
