"""Fits workers and their KV pools into host memory. A pool is resident only once used, so it is checked up front."""

import gc
from pathlib import Path

import psutil

from baton.settings import EngineSettings
from model_engine.loading.download import stored_bytes
from model_engine.loading.heap import trim_heap
from serving_core.errors import SetupError

RUNTIME_BYTES = 600_000_000  # what a worker needs beside its weights and its pool

_CGROUP = Path("/sys/fs/cgroup")


def gigabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.2f} GB"


def available_bytes() -> int:
    """Free memory, within a container's limit. Cached files count as free."""
    on_host = psutil.virtual_memory().available
    in_cgroup_v2 = _cgroup_free_bytes(_CGROUP, "memory.max", "memory.current", stat_prefix="")
    in_cgroup_v1 = _cgroup_free_bytes(
        _CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", stat_prefix="total_"
    )
    return min(free for free in (on_host, in_cgroup_v2, in_cgroup_v1) if free is not None)


def _cgroup_free_bytes(folder: Path, limit_file: str, usage_file: str, stat_prefix: str) -> int | None:
    """None if these files are absent, or set no limit."""
    try:
        limit = int((folder / limit_file).read_text())
        used = int((folder / usage_file).read_text())
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        cached_files = int(stats[f"{stat_prefix}inactive_file"]) + int(stats[f"{stat_prefix}active_file"])
    except (OSError, ValueError, KeyError):
        return None
    return limit - used + cached_files


def spare_bytes_per_rank(
    folder: Path, settings: EngineSettings, free_bytes: int, *, ranks_on_host: int, ranks_per_worker: int = 1
) -> int:
    """The host memory that each rank has left for its KV pool, after its runtime and its part of the weights."""
    needed_bytes = RUNTIME_BYTES + _host_weight_bytes(folder, settings) // ranks_per_worker
    if ranks_on_host * needed_bytes >= free_bytes:
        advice = "Run fewer workers or a smaller model" if ranks_on_host > 1 else "Run a smaller model"
        raise SetupError(
            f"Too little memory: {ranks_on_host} x {gigabytes(needed_bytes)} for weights and runtime, "
            f"with {gigabytes(free_bytes)} free. {advice}, or free some memory."
        )
    return free_bytes // ranks_on_host - needed_bytes


def _host_weight_bytes(folder: Path, settings: EngineSettings) -> int:
    """As far as the sizes of the files tell. Dummy weights have no files, and are counted once the config is read."""
    if settings.device == "cuda" or settings.load_format == "dummy":
        return 0
    if settings.quantize != "none":
        return stored_bytes(folder) // 2
    return stored_bytes(folder)


def spare_after_weights(spare_bytes: int, weight_bytes: int) -> int:
    if weight_bytes >= spare_bytes:
        raise SetupError(
            f"Too little memory: the weights need {gigabytes(weight_bytes)}, and a worker has "
            f"{gigabytes(spare_bytes)}. Run fewer workers or a smaller model, or free some memory."
        )
    return spare_bytes - weight_bytes


def num_pool_blocks(settings: EngineSettings, block_bytes: int, max_blocks: int, spare_bytes: int) -> int:
    """The size of a KV pool in host memory: --kv-blocks if that fits, or else a share of the spare memory."""
    if settings.kv_blocks is None:
        num_blocks = min(int(settings.memory_fraction * spare_bytes) // block_bytes, max_blocks)
        if not num_blocks:
            raise SetupError(
                f"Too little memory: --memory-fraction {settings.memory_fraction:g} of the {gigabytes(spare_bytes)} "
                "that the model leaves holds no KV block. Raise it, or free some memory."
            )
        return num_blocks

    pool_bytes = settings.kv_blocks * block_bytes
    if pool_bytes > spare_bytes:
        raise SetupError(
            f"Too little memory: --kv-blocks {settings.kv_blocks} needs {gigabytes(pool_bytes)}, "
            f"and the model leaves {gigabytes(spare_bytes)}. Lower it to {spare_bytes // block_bytes} or less."
        )
    return settings.kv_blocks


def trim_and_freeze_heap() -> None:
    """Once the model is loaded: give back what loading freed, and keep the garbage collector off all that is left."""
    gc.unfreeze()
    gc.collect()
    trim_heap()
    gc.freeze()  # a full collection over torch's and transformers' objects would be a gap in every stream
