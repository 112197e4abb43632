"""Replicas that all see the same GPUs take one each, by a lock on a file, which ends with the process."""

import fcntl
import os
import subprocess
from pathlib import Path
from urllib.parse import quote

from serving_core.errors import SetupError


def claim_gpu(folder: Path) -> list[str]:
    """For CUDA_VISIBLE_DEVICES: the claimed one, then the others. Call it before anything starts CUDA."""
    gpus = _visible()
    for index, gpu in enumerate(gpus):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = os.open(folder / f"{quote(gpu, safe='')}.lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise SetupError(f"Cannot use --gpu-locks {str(folder)!r}: {error.strerror}.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
        else:
            return [*gpus[index:], *gpus[:index]]
    raise SetupError(
        f"Other workers have claimed all {len(gpus)} GPUs in {str(folder)!r}. Run fewer, or leave --gpu-locks out and "
        "let them share GPUs by --gpu-memory-fraction."
    )


def _visible() -> list[str]:
    """By UUID, as an index means another GPU in a container that was given other ones."""
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        uuids = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        uuids = []
    if not uuids:
        raise SetupError(
            "--gpu-locks needs nvidia-smi to list a GPU. Check the driver, and that the container has GPUs."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise SetupError("--gpu-locks needs a GPU, and an empty CUDA_VISIBLE_DEVICES hides them all. Unset it.")
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return [uuids[int(name)] if name.isdecimal() and int(name) < len(uuids) else name for name in named] or uuids
