"""Triton keeps its compiled kernels and their launchers in one folder, and cannot run unless it can write there."""

import logging
import os
import tempfile
from pathlib import Path

from serving_core.errors import SetupError

log = logging.getLogger(__name__)

_ADVICE = "Set TRITON_CACHE_DIR to a writable folder that lasts."


def ensure_writable() -> None:
    """Call it before Triton compiles. A temporary folder takes the place of one that is read-only."""
    home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))  # noqa: PTH111 (Path raises with no home)
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or home / ".triton" / "cache")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        problem = f"Triton cannot write to {folder} ({error.strerror})"
        substitute = _temporary_folder(problem)
        os.environ["TRITON_CACHE_DIR"] = str(substitute)
        log.warning("%s, so compiled kernels go to %s. %s", problem, substitute, _ADVICE)


def _temporary_folder(problem: str) -> Path:
    """The same folder at each start. Triton runs what it finds there, so others must not be able to write to it."""
    try:
        folder = Path(tempfile.gettempdir(), f"baton-triton-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        raise SetupError(f"{problem}, nor to a temporary folder. {_ADVICE}") from None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise SetupError(f"{problem}, and others can write to {folder}. {_ADVICE}")
    return folder
