"""`baton up` and `baton proxy`. The proxy runs in this process; workers and a private Redis are its children."""

import asyncio
import contextlib
import dataclasses
import gc
import itertools
import json
import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from rich.console import Console

from baton.credentials import read_cluster_auth
from baton.hardware import cpu as machine
from baton.hardware.gpus import GpuShare, count_elsewhere, settle_device, share_gpus
from baton.hardware.host_memory import spare_bytes
from baton.launch import progress
from baton.launch.private_redis import private_redis
from baton.launch.process import stop_on_signals
from baton.launch.proxy import proxy_options, url_of
from baton.launch.supervisor import Child
from baton.settings import (
    ClusterSettings,
    Degrees,
    EngineSettings,
    ProxySettings,
    Role,
    TelemetrySettings,
    WorkerCounts,
    as_flags,
)
from baton.worker.main import describe
from model_engine.loading.download import locate
from model_engine.loading.progress import READING
from pool_tuner.report.terminal import make_console
from proxy.routing.workers import Cluster
from proxy.server import Proxy
from serving_core.directory.embedded import EmbeddedDirectory
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.mirror import Feed
from serving_core.directory.reporter import DirectoryDown
from serving_core.errors import SetupError
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.sockets import listen
from serving_core.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_POLL_S = 0.05
_REDIS_START_S = 5.0
_KV_FETCH_S = 12.0  # a worker that has drained stays while others fetch its KV


class _Parts(contextlib.AsyncExitStack):
    """Tasks that are stopped last to first, each in full before the next. The first to fail fails the whole."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, *coroutines: Coroutine[Any, Any, None]) -> None:
        tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
        self._tasks += tasks

        async def stop() -> None:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.push_async_callback(stop)

    async def watch(self, seconds: float | None = None) -> None:
        done, _ = await asyncio.wait(self._tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()


async def proxy_alone(redis: str, settings: ProxySettings, cluster: ClusterSettings, tracer: Tracer) -> None:
    options, auth = proxy_options(settings), read_cluster_auth(cluster, serves=False)
    listener, directory = listen(settings.host, settings.port), RedisDirectory(redis)
    hurry = stop_on_signals()
    async with _Parts() as parts:
        parts.push_async_callback(directory.close)
        parts.start(Proxy(listener, directory, options, auth, tracer).run(hurry))
        log.info(
            "The proxy listens at %s, with the workers in Redis at %s", url_of(listener, settings), directory.location
        )
        await parts.watch()


async def up(
    model: str,
    layout: WorkerCounts,
    degrees: Degrees,
    redis: str | None,
    front: ProxySettings,
    engine: EngineSettings,
    cluster: ClusterSettings,
    telemetry: TelemetrySettings,
    tracer: Tracer,
) -> None:
    started_at, console, roles = time.monotonic(), make_console(soft_wrap=True), layout.roles()
    if not roles or (redis is None and set(roles) == {"prefill"}):
        raise SetupError("Nothing here could decode. Add --decode 1 or --unified 1.")
    if cluster.cluster_secret is None:
        cluster = dataclasses.replace(cluster, cluster_secret=secrets.token_hex(32))
    options, auth = proxy_options(front), read_cluster_auth(cluster, serves=True)
    listener = listen(front.host, front.port)
    engine, gpus = settle_device(engine, count_elsewhere)
    ranks = [degrees.of(role).ranks for role in roles]
    if 0 < len(gpus) < max(ranks):
        raise SetupError(f"Each of a worker's {max(ranks)} ranks needs a GPU of its own, and there are {len(gpus)}.")
    gpu_shares = share_gpus(gpus, sum(ranks), engine) if gpus else []
    folder = locate(model, config_alone=engine.load_format == "dummy", with_code=engine.trust_remote_code)
    spare_bytes(folder, engine, len(roles), machine.available_bytes())
    hurry = stop_on_signals()
    async with _Parts() as parts:
        directory, url, description = await _open_directory(redis, parts, auth, hurry)
        console.print(f"Model      {model}\nDirectory  {description}")
        workers = _workers(model, roles, degrees, _environment(url, cluster, telemetry), engine, gpu_shares)
        proxy = Proxy(listener, directory, options, auth, tracer)
        # The proxy stops first. Its workers are then idle, unless they also serve other proxies on the same Redis.
        work_s = engine.drain_timeout + engine.finish_timeout + _KV_FETCH_S if redis else 0.0
        parts.start(*(worker.supervise(hurry, work_s) for worker in workers))
        parts.start(proxy.run(hurry))
        console.print("Starting the workers. A first start also compiles the kernels.")
        with contextlib.closing(progress.open_display(console, telemetry.log_format)) as display:
            while not all(worker.proven for worker in workers):
                await parts.watch(_POLL_S)
                _show_progress(workers, display)
                _note_ready(workers, proxy.cluster, console)
        gc.freeze()
        console.print(f"Ready in {time.monotonic() - started_at:.1f} s at {url_of(listener, front)}")
        console.print("That address has a status page for a browser. Or try:\n")
        console.print(_curl_line(url_of(listener, front), model, front))
        await parts.watch()


async def _open_directory(
    url: str | None, parts: _Parts, auth: ClusterAuth, hurry: asyncio.Event
) -> tuple[Feed, str, str]:
    """The proxy's end of the directory, the URL for the workers, and what to tell the user."""
    server = None
    if url is None:
        if (private := private_redis()) is None:
            embedded = EmbeddedDirectory(auth)
            parts.push_async_callback(embedded.close)
            return embedded, embedded.url, "embedded in the proxy (no redis-server on PATH)"
        server, url = private
        parts.start(server.supervise(hurry))
    directory, deadline = RedisDirectory(url), time.monotonic() + _REDIS_START_S
    parts.push_async_callback(directory.close)
    while True:
        try:
            await directory.ping()
            break
        except DirectoryDown as error:
            if time.monotonic() > deadline:
                raise SetupError(f"Cannot use {error}. Check --redis.") from None
            await (parts.watch(_POLL_S) if server else asyncio.sleep(_POLL_S))
    if server:
        server.proven = True
    return directory, url, f"{'a private ' if server else ''}Redis at {directory.location}"


def _environment(directory_url: str, cluster: ClusterSettings, telemetry: TelemetrySettings) -> dict[str, str]:
    """For the workers. Secrets go by it, as anyone can read a command line. The clients' keys are left out."""
    of_one_worker = ("BATON_METRICS_PORT", "BATON_GPU_LOCKS", "RANK")
    left_out = ("BATON_API_KEY", "BATON_ADMIN_KEY", "VLLM_API_KEY", *of_one_worker)
    inherited = {name: value for name, value in os.environ.items() if name not in left_out}
    given = dataclasses.asdict(cluster) | dataclasses.asdict(telemetry)
    own = {f"BATON_{name.upper()}": str(value) for name, value in given.items() if value}
    return inherited | own | {"BATON_REDIS": directory_url, progress.TO_PARENT: "1"}


def _workers(
    model: str,
    roles: Sequence[Role],
    degrees: Degrees,
    env: dict[str, str],
    engine: EngineSettings,
    gpu_shares: Sequence[GpuShare],
) -> list[Child]:
    # BATON_HOST and BATON_PORT are the proxy's.
    fixed = ["--host=127.0.0.1", "--port=0", "--advertise-host=127.0.0.1", f"--workers-on-host={len(roles)}", "--quiet"]
    ends = list(itertools.accumulate(degrees.of(role).ranks for role in roles))
    shares = machine.share_out(machine.usable_cores(), ends[-1])  # by rank
    most_threads = max(1, machine.default_threads(machine.usable_cores()) // ends[-1] + 1)
    children = []
    for role, start, end in zip(roles, [0, *ends], ends, strict=False):
        threads = engine.threads or min(most_threads, *map(machine.default_threads, shares[start:end]))
        own, cores = dataclasses.replace(engine, threads=threads), sorted(set().union(*shares[start:end]))
        if gpus := gpu_shares[start:end]:
            own = dataclasses.replace(own, gpu_memory_fraction=min(gpu.memory_fraction for gpu in gpus))
            env = env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[0].visible)}
        given = dataclasses.asdict(own) | dataclasses.asdict(degrees.of(role))
        flags = [*fixed, f"--cores={','.join(map(str, cores))}", *as_flags(given)]
        children.append(Child(f"{role} worker", [sys.executable, "-P", "-m", "baton", role, *flags, "--", model], env))
    return children


def _show_progress(workers: Sequence[Child], display: progress.Display) -> None:
    for number, worker in enumerate(workers, 1):
        name = f"{worker.name} {number}"
        if worker.proven:
            display.remove(name)
        elif worker.progress is None:
            display.wait(name, "Starting")
        elif worker.progress.done_bytes < worker.progress.total_bytes:
            display.show(name, worker.progress)
        else:
            display.wait(name, "Preparing the kernels" if worker.progress.stage == READING else "Loading the model")


def _note_ready(workers: Sequence[Child], cluster: Cluster, console: Console) -> None:
    entries = {e.info.pid: e for e in cluster.mirror.workers.values() if e.info.address.startswith("127.0.0.1:")}
    for worker in workers:
        entry = entries.get(worker.pid or 0)
        if worker.proven or entry is None or cluster.state(entry) in ("starting", "unreachable"):
            continue
        if difference := cluster.mismatch(entry):
            problem = f"The {worker.name} differs from the model that this Redis has on record: its {difference}."
            raise SetupError(f"{problem} {cluster.fix(entry) or ''}".strip())
        worker.proven = True
        console.print(f"Worker     {entry.info.id} {describe(entry.info)}")


def _curl_line(url: str, model: str, front: ProxySettings) -> str:
    name = front.served_model_name[0] if front.served_model_name else model
    body = {"model": name, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
    key = ["-H", "Authorization: Bearer YOUR_KEY"] if front.api_key or front.admin_key else []
    headers = [*key, "-H", "Content-Type: application/json"]
    return shlex.join(["curl", f"{url}/v1/chat/completions", *headers, "-d", json.dumps(body)])
