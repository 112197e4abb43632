"""The checks that need no worker: the device, memory, shared memory and Redis."""

import asyncio
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from baton.cli.doctor.findings import Finding, failure
from baton.hardware import cpu as machine
from baton.hardware.host_memory import RUNTIME_BYTES
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.reporter import DirectoryDown
from serving_core.errors import SetupError

_SHARED, _RDMA = Path("/dev/shm"), Path("/dev/infiniband")
_NCCL_SHARED_BYTES = 1 << 30


def check_device(asked: str, gpus: int, lack: str) -> Iterator[Finding]:
    if gpus:
        yield Finding("Device", "ok", f"torch finds {gpus} GPU{'s' * (gpus > 1)}.")
    elif asked == "cuda":
        yield Finding("Device", "FAIL", f"No GPU, as {lack}.", "Mend that, or use --device cpu.")
    elif lack and shutil.which("nvidia-smi"):
        mend = "If there is one to use, install a CUDA build of torch, and give the container the GPU."
        yield Finding("Device", "note", f"nvidia-smi is here, but no GPU can be used, as {lack}.", mend)
    threads, free = machine.default_threads(machine.usable_cores()), machine.available_bytes()
    text = f"{threads} CPU core{'s' * (threads > 1)} and {machine.gigabytes(free)} of free memory."
    if free > 2 * RUNTIME_BYTES:
        yield Finding("Host", "ok", text)
    else:
        mend = (
            f"A worker needs {machine.gigabytes(RUNTIME_BYTES)} beside its weights and KV. To run one here, free some."
        )
        yield Finding("Host", "note", text, mend)


def check_shared_memory(on_gpu: bool) -> Iterator[Finding]:
    free = shutil.disk_usage(_SHARED).free if _SHARED.is_dir() else 0
    text = f"{machine.gigabytes(free)} free in {_SHARED}."
    if not on_gpu or free >= _NCCL_SHARED_BYTES:
        yield Finding("Shared memory", "ok", text + ("" if on_gpu else " Workers on a CPU need none."))
    else:
        mend = "NCCL can fail with under 1 GB. Set shm_size in compose, or --shm-size=2g for `docker run`."
        yield Finding("Shared memory", "FAIL", text, mend)
    if _RDMA.exists() and (most := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) != resource.RLIM_INFINITY:
        mend = "Run `ulimit -l unlimited`, or give the container that limit and IPC_LOCK."
        yield Finding("RDMA", "FAIL", f"Only {machine.gigabytes(most)} of memory may be locked.", mend)


def check_redis(url: str | None) -> Finding:
    if url is not None:
        return asyncio.run(_check_server(url))
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return Finding("Redis", "ok", f"`baton up` will start {program}. Give --redis to check a running one.")
    mend = "For several machines or proxies, install Redis 7.0 or later."
    return Finding("Redis", "note", "There is no redis-server on PATH, so `baton up` will do without.", mend)


async def _check_server(url: str) -> Finding:
    try:
        directory = RedisDirectory(url)
    except SetupError as error:
        return failure("Redis", error)
    try:
        version = await directory.try_out()
    except DirectoryDown as error:
        return Finding("Redis", "FAIL", f"{error}.", _redis_mend(str(error).lower()))
    finally:
        await directory.close()
    if version and int(version.partition(".")[0]) < 7:
        return Finding("Redis", "FAIL", f"{directory.location} has version {version}.", "Upgrade it to 7.0 or later.")
    return Finding("Redis", "ok", f"{directory.location} (version {version or 'not told'}) takes writes and scripts.")


def _redis_mend(error: str) -> str:
    for signs, mend in (
        (("auth", "password"), "Put its password in --redis, as redis://:PASSWORD@HOST:6379."),
        (("permission", "noperm"), "Give this user the keys and channels baton:*, and scripting."),
        (("maxmemory",), "Raise its maxmemory."),
        (("replica",), "Point --redis at the primary."),
        (("cluster", "slot"), "Check that the Redis Cluster serves every slot, and give --redis no database number."),
        (("certificate", "ssl"), "Check rediss://, and give the signer as ?ssl_ca_certs=FILE."),
    ):
        if any(sign in error for sign in signs):
            return mend
    return "Start it, or check the host and port in --redis and any firewall between."
