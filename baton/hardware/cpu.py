"""The cores and memory that this process may use, and how to share them out."""

import contextlib
import ctypes
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from serving_core.errors import SetupError

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> list[int]:
    """Hardware threads of one physical core are neighbours in the list."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_physical_core(core), core))


def default_threads(cores: Sequence[int]) -> int:
    """One for each physical core, as siblings share its FMA units, and no more than a container's CPU quota."""
    threads = len({_physical_core(core) for core in cores})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            threads = min(threads, max(1, quota // period)) if quota > 0 else threads
    return threads


def share_out(cores: Sequence[int], workers: int) -> list[list[int]]:
    """Neighbouring cores for each worker. Workers share a core only when there are too few."""
    if workers > len(cores):
        return [[cores[index % len(cores)]] for index in range(workers)]
    return [list(cores[i * len(cores) // workers : (i + 1) * len(cores) // workers]) for i in range(workers)]


def parse_cores(text: str) -> list[int]:
    usable, cores = usable_cores(), list[int]()
    try:
        for part in text.split(","):
            first, _, last = part.partition("-")
            cores += range(int(first), min(int(last or first), max(usable) + 1) + 1)
    except ValueError:
        raise SetupError(f"--cores is {text!r}. Write it like 0-3,8.") from None
    if not cores or not set(cores) <= set(usable):
        raise SetupError(f"--cores is {text!r}, but this process may use only {','.join(map(str, sorted(usable)))}.")
    return sorted(set(cores))


def pin(cores: Sequence[int]) -> None:
    """Pin the threads there are; later ones inherit it. Only Linux can."""
    if sys.platform == "linux":
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def available_bytes() -> int:
    """Free memory, within a container's limit. Cached files count as free."""
    available = psutil.virtual_memory().available
    for folder, names, prefix in (
        (_CGROUP, ("memory.max", "memory.current"), ""),
        (_CGROUP / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ):
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit, used = (int((folder / name).read_text()) for name in names)
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            files = int(stats[f"{prefix}inactive_file"]) + int(stats[f"{prefix}active_file"])
            available = min(available, limit - used + files)
    return available


def settle_memory() -> None:
    """Once the model is loaded: give back what loading freed, and keep the collector off all that is left."""
    gc.unfreeze()
    gc.collect()
    with contextlib.suppress(AttributeError):  # glibc keeps what was freed between live allocations, up to 100 MB
        ctypes.CDLL(None).malloc_trim(0)
    gc.freeze()  # a full collection over torch's and transformers' objects would be a gap in every stream


def gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.2f} GB"


def _physical_core(core: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core
