"""Fits workers and their KV pools into memory. A pool is resident only once used, so the check is made up front."""

from pathlib import Path

from baton.machine import gigabytes
from baton.settings import EngineSettings
from model_engine.model_files import weight_files
from serving_core.block_keys import blocks_for
from serving_core.errors import SetupError

RUNTIME_BYTES = 600_000_000  # what a worker needs beside its weights and its pool


def spare_bytes(folder: Path, workers: int, available_bytes: int) -> int:
    """The memory that is left for each worker's pool."""
    each = sum(path.stat().st_size for path in weight_files(folder)) + RUNTIME_BYTES
    if workers * each >= available_bytes:
        advice = "Run fewer workers or a smaller model" if workers > 1 else "Run a smaller model"
        raise SetupError(
            f"Too little memory: {workers} x {gigabytes(each)} for weights and runtime, "
            f"with {gigabytes(available_bytes)} free. {advice}, or free some memory."
        )
    return available_bytes // workers - each


def pool_blocks(settings: EngineSettings, block_bytes: int, max_model_len: int, spare: int) -> int:
    if settings.kv_blocks is None:
        most_in_use = settings.max_batch_size * blocks_for(max_model_len, settings.block_size)
        blocks = min(int(settings.memory_fraction * spare) // block_bytes, most_in_use)
        if not blocks:
            raise SetupError(
                f"Too little memory: --memory-fraction {settings.memory_fraction:g} of the {gigabytes(spare)} "
                "that the model leaves holds no KV block. Raise it, or free some memory."
            )
        return blocks
    if settings.kv_blocks * block_bytes > spare:
        raise SetupError(
            f"Too little memory: --kv-blocks {settings.kv_blocks} needs {gigabytes(settings.kv_blocks * block_bytes)}, "
            f"and the model leaves {gigabytes(spare)}. Lower it to {spare // block_bytes} or less."
        )
    return settings.kv_blocks
