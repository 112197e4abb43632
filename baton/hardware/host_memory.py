"""Fits workers and their KV pools into host memory. A pool is resident only once used, so it is checked up front."""

from pathlib import Path

from baton.hardware.cpu import gigabytes
from baton.settings import EngineSettings
from baton.worker.ranks.rank_info import RankInfo
from model_engine.loading.download import stored_bytes
from serving_core.errors import SetupError

RUNTIME_BYTES = 600_000_000  # what a worker needs beside its weights and its pool
_ALONE = RankInfo()


def spare_bytes(
    folder: Path, settings: EngineSettings, workers: int, available_bytes: int, seat: RankInfo = _ALONE
) -> int:
    """The memory that is left for each rank's pool, if that is in host memory."""
    from_files = settings.device != "cuda" and settings.load_format != "dummy"
    weights = stored_bytes(folder) // (2 if settings.quantize == "int8" else 1) if from_files else 0
    workers, each = workers * seat.local_ranks, RUNTIME_BYTES + weights // seat.shard.parallel_config.ranks
    if workers * each >= available_bytes:
        advice = "Run fewer workers or a smaller model" if workers > 1 else "Run a smaller model"
        raise SetupError(
            f"Too little memory: {workers} x {gigabytes(each)} for weights and runtime, "
            f"with {gigabytes(available_bytes)} free. {advice}, or free some memory."
        )
    return available_bytes // workers - each


def spare_after(spare: int, weight_bytes: int) -> int:
    if weight_bytes >= spare:
        raise SetupError(
            f"Too little memory: the weights need {gigabytes(weight_bytes)}, and a worker has {gigabytes(spare)}. "
            "Run fewer workers or a smaller model, or free some memory."
        )
    return spare - weight_bytes


def pool_blocks(settings: EngineSettings, block_bytes: int, most_blocks: int, spare: int) -> int:
    if settings.kv_blocks is None:
        blocks = min(int(settings.memory_fraction * spare) // block_bytes, most_blocks)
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
