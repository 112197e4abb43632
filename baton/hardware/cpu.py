"""The CPU cores that this process may use, and how to divide them among workers."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from serving_core.errors import SetupError

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup v2, and v1


def usable_cores() -> list[int]:
    """Hardware threads of one physical core are neighbours in the list."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_physical_core(core), core))


def default_threads(cores: Sequence[int]) -> int:
    """One for each physical core, as siblings share its FMA units, and no more than a container's CPU quota."""
    threads = len({_physical_core(core) for core in cores})
    for files in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # not this version of cgroups, or "max" for no quota
            text = " ".join((_CGROUP / name).read_text() for name in files)
            quota_us, period_us = map(int, text.split())
            if quota_us > 0:
                threads = min(threads, max(1, quota_us // period_us))
    return threads


def divide_cores(cores: Sequence[int], num_workers: int) -> list[list[int]]:
    """Neighbouring cores for each worker. Workers share a core only when there are too few."""
    if num_workers > len(cores):
        return [[cores[index % len(cores)]] for index in range(num_workers)]
    shares = []
    for index in range(num_workers):
        start = index * len(cores) // num_workers
        end = (index + 1) * len(cores) // num_workers
        shares.append(list(cores[start:end]))
    return shares


def parse_cores(text: str) -> list[int]:
    """Read a list such as 0-3,8."""
    usable = usable_cores()
    first_unusable = max(usable) + 1  # a huge range is cut there, and is still refused below
    cores: set[int] = set()
    try:
        for part in text.split(","):
            first, _, last = part.partition("-")
            end = min(int(last or first), first_unusable)
            cores.update(range(int(first), end + 1))
    except ValueError:
        raise SetupError(f"--cores is {text!r}. Write it like 0-3,8.") from None
    if not cores or not cores <= set(usable):
        raise SetupError(f"--cores is {text!r}, but this process may use only {format_cores(sorted(usable))}.")
    return sorted(cores)


def format_cores(cores: Sequence[int]) -> str:
    return ",".join(map(str, cores))


def pin(cores: Sequence[int]) -> None:
    """Pin this process's threads to the cores. Later threads inherit that. Only Linux can do it."""
    if sys.platform == "linux":
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cores)


def _physical_core(core: int) -> int:
    """The first hardware thread of the physical core that this one belongs to."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core
