"""Lets replicas that all see the same GPUs take one each. The claim is a file lock, which ends with the process."""

import fcntl
import os
import subprocess
from pathlib import Path
from urllib.parse import quote

from baton.hardware.gpus import rotate_to_front
from serving_core.errors import SetupError


def claim_gpu(folder: Path) -> list[str]:
    """Returns the claimed GPU and then the others, for CUDA_VISIBLE_DEVICES. Call it before anything starts CUDA."""
    gpus = visible_gpu_uuids()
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
            return rotate_to_front(gpus, index)
    raise SetupError(
        f"Other workers have claimed all {len(gpus)} GPUs in {str(folder)!r}. Run fewer, or leave --gpu-locks out and "
        "let them share GPUs by --gpu-memory-fraction."
    )


def visible_gpu_uuids() -> list[str]:
    """Locks are named by UUID, because an index means another GPU in a container that was given other ones."""
    try:
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        uuids = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    except (OSError, subprocess.SubprocessError):
        uuids = []
    if not uuids:
        raise SetupError(
            "--gpu-locks needs nvidia-smi to list a GPU. Check the driver, and that the container has GPUs."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "":
        raise SetupError("--gpu-locks needs a GPU, and an empty CUDA_VISIBLE_DEVICES hides them all. Unset it.")
    names = [name.strip() for name in (visible or "").split(",") if name.strip()]
    if not names:
        return uuids
    return [_as_uuid(name, uuids) for name in names]


def _as_uuid(name: str, uuids: list[str]) -> str:
    is_index = name.isdecimal() and int(name) < len(uuids)
    return uuids[int(name)] if is_index else name
