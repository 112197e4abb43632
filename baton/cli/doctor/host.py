"""The checks that need no worker: the device, memory, shared memory and Redis."""

import asyncio
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from baton.cli.doctor.findings import Finding, failure
from baton.hardware import cpu
from baton.hardware.host_memory import RUNTIME_BYTES, available_bytes, gigabytes
from baton.launch.private_redis import find_redis_server
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.reporter import DirectoryDown
from serving_core.errors import SetupError

_SHARED_MEMORY = Path("/dev/shm")
_RDMA_DEVICES = Path("/dev/infiniband")
_NCCL_SHARED_BYTES = 1 << 30
# Words in an error from Redis, and the fix. The first match counts.
_REDIS_FIXES = (
    (("auth", "password"), "Put its password in --redis, as redis://:PASSWORD@HOST:6379."),
    (("permission", "noperm"), "Give this user the keys and channels baton:*, and scripting."),
    (("maxmemory",), "Raise its maxmemory."),
    (("replica",), "Point --redis at the primary."),
    (("cluster", "slot"), "Check that the Redis Cluster serves every slot, and give --redis no database number."),
    (("certificate", "ssl"), "Check rediss://, and give the signer as ?ssl_ca_certs=FILE."),
)


def check_device(device: str, num_gpus: int, why_none: str) -> Iterator[Finding]:
    """A machine with no sign of a GPU gets no finding, unless one was asked for."""
    if num_gpus:
        noun = "GPUs" if num_gpus > 1 else "GPU"
        yield Finding("Device", "ok", f"torch finds {num_gpus} {noun}.")
    elif device == "cuda":
        yield Finding("Device", "FAIL", f"No GPU, as {why_none}.", "Fix that, or use --device cpu.")
    elif why_none and shutil.which("nvidia-smi"):
        fix = "If there is one to use, install a CUDA build of torch, and give the container the GPU."
        yield Finding("Device", "note", f"nvidia-smi is here, but no GPU can be used, as {why_none}.", fix)


def check_cores_and_memory() -> Finding:
    num_cores = cpu.default_threads(cpu.usable_cores())
    free_bytes = available_bytes()
    noun = "cores" if num_cores > 1 else "core"
    text = f"{num_cores} CPU {noun} and {gigabytes(free_bytes)} of free memory."
    if free_bytes > 2 * RUNTIME_BYTES:
        return Finding("Host", "ok", text)
    fix = f"A worker needs {gigabytes(RUNTIME_BYTES)} beside its weights and KV. To run one here, free some."
    return Finding("Host", "note", text, fix)


def check_shared_memory(*, on_gpu: bool) -> Finding:
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.is_dir() else 0
    text = f"{gigabytes(free_bytes)} free in {_SHARED_MEMORY}."
    if not on_gpu:
        return Finding("Shared memory", "ok", f"{text} Workers on a CPU need none.")
    if free_bytes >= _NCCL_SHARED_BYTES:
        return Finding("Shared memory", "ok", text)
    fix = "NCCL can fail with under 1 GB. Set shm_size in compose, or --shm-size=2g for `docker run`."
    return Finding("Shared memory", "FAIL", text, fix)


def check_locked_memory() -> Iterator[Finding]:
    """RDMA locks the memory that it transfers."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if _RDMA_DEVICES.exists() and limit_bytes != resource.RLIM_INFINITY:
        fix = "Run `ulimit -l unlimited`, or give the container that limit and IPC_LOCK."
        yield Finding("RDMA", "FAIL", f"Only {gigabytes(limit_bytes)} of memory may be locked.", fix)


def check_redis(url: str | None) -> Finding:
    if url is not None:
        return asyncio.run(_check_server(url))
    program = find_redis_server()
    if program:
        return Finding("Redis", "ok", f"`baton up` will start {program}. Give --redis to check a running one.")
    fix = "For several machines or proxies, install Redis 7.0 or later."
    return Finding("Redis", "note", "There is no redis-server on PATH, so `baton up` will do without.", fix)


async def _check_server(url: str) -> Finding:
    try:
        directory = RedisDirectory(url)
    except SetupError as error:
        return failure("Redis", error)
    try:
        version = await directory.try_out()
    except DirectoryDown as error:
        return Finding("Redis", "FAIL", f"{error}.", _redis_fix(str(error).lower()))
    finally:
        await directory.close()
    if version and int(version.partition(".")[0]) < 7:
        return Finding("Redis", "FAIL", f"{directory.location} has version {version}.", "Upgrade it to 7.0 or later.")
    return Finding("Redis", "ok", f"{directory.location} (version {version or 'not told'}) takes writes and scripts.")


def _redis_fix(error: str) -> str:
    for words, fix in _REDIS_FIXES:
        if any(word in error for word in words):
            return fix
    return "Start it, or check the host and port in --redis and any firewall between."
