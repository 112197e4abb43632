"""Sets a rank's second tier of KV up, from --kv-offload-gb."""

import errno
import logging
import tempfile
from pathlib import Path

from baton.hardware.cpu import gigabytes
from baton.worker.load_model import EngineConfig
from kv_transfer.offload import FileStorage, MemoryStorage, Storage
from serving_core.errors import SetupError
from serving_core.mounts import is_in_memory

log = logging.getLogger(__name__)


def places_for(plan: EngineConfig) -> int:
    """The blocks that it holds. The size is the whole worker's, and every rank comes to the same count."""
    if not (size_gb := plan.settings.kv_offload_gb):
        return 0
    if not (places := int(size_gb * 1e9) // plan.whole_shape.size_bytes):
        raise SetupError(
            f"--kv-offload-gb {size_gb:g} is less than one block of {plan.whole_shape.size_bytes:,} bytes."
        )
    return places


def memory_bytes(plan: EngineConfig) -> int:
    """What this rank's tier takes of the host's memory: all of its size, unless it is a file on a disk."""
    settings = plan.settings
    size_bytes = places_for(plan) * plan.shape.size_bytes
    if not size_bytes or (settings.device == "cuda" and settings.kv_offload_dir is None):
        return size_bytes
    return size_bytes if is_in_memory(settings.kv_offload_dir or Path(tempfile.gettempdir())) else 0


def open_medium(plan: EngineConfig, spare_bytes: int) -> Storage | None:
    settings, size_bytes = plan.settings, places_for(plan) * plan.shape.size_bytes
    if not size_bytes:
        if settings.kv_offload_dir:
            log.warning("--kv-offload-dir does nothing without --kv-offload-gb.")
        return None
    if memory_bytes(plan) > spare_bytes:
        raise SetupError(
            f"Too little memory: --kv-offload-gb needs {gigabytes(size_bytes)} here, and {gigabytes(spare_bytes)} "
            "is free for that. Lower it, or give a --kv-offload-dir that is on a disk."
        )
    if settings.device == "cuda" and settings.kv_offload_dir is None:
        return MemoryStorage(size_bytes)
    try:
        return FileStorage(size_bytes, settings.kv_offload_dir)
    except OSError as error:
        too_large = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise SetupError(
            f"Cannot make a file of {gigabytes(size_bytes)} in {settings.kv_offload_dir or tempfile.gettempdir()}: "
            f"{error.strerror}. {'Lower --kv-offload-gb, or give' if too_large else 'Give'} another --kv-offload-dir."
        ) from None
