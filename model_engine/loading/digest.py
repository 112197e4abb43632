"""The digest that tells whether two workers have the same weights.

Each file is hashed once. Its SHA-256 is then remembered under its stamp, which any change to a file on a disk alters.
One in memory is hashed at each start, as a write through a mapping leaves its times alone.
The name that the hub's cache gives a file is not trusted, as a write through a snapshot's link leaves it as it was.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from model_engine.loading.download import weight_files
from model_engine.loading.progress import HASHING, Counter, Report, no_report
from serving_core.errors import SetupError
from serving_core.kv.block_hash import hash_fields
from serving_core.mounts import is_in_memory

log = logging.getLogger(__name__)

_THREADS = 8
_READ_BYTES = 1 << 20
_SMALL_BYTES = 16 << 20  # a smaller file is hashed in about the time that remembering it would take
_SLOWEST_BYTES_PER_S = 20e6  # a process that hashes more slowly than this is not waited for
_SAMPLES = 32
_SAMPLE_BYTES = 4096
_FINE_TICK_S = 0.02  # of the clock behind a file's times
_COARSE_TICK_S = 2.0  # where those are whole seconds


class WeightsDigest:
    """Taken before the weights are loaded, and confirmed afterwards. It is the same for the same bytes anywhere."""

    def __init__(self, folder: Path, report: Report = no_report) -> None:
        self._folder = folder
        self._report = report
        with _reading(folder):
            files = self._files()
            self._stamps = [file.stamp for file in files]
            self._digest = _digest(files, report)

    def confirmed(self) -> str:
        """The digest, if the files still hold the bytes that it was taken of."""
        with _reading(self._folder):
            files = self._files()
            untouched = [file.stamp for file in files] == self._stamps
            if untouched or _digest(files, self._report) == self._digest:
                return self._digest
        raise SetupError(f"The weights in {self._folder} changed while they were loaded. Start again.")

    def _files(self) -> list["_File"]:
        return [_File(path) for path in weight_files(self._folder)]


class _File:
    """A file of weights, and what the cache knows of it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size_bytes = path.stat().st_size
        self.stamp = _stamp(path)
        self._record = Path(constants.HF_ASSETS_CACHE, "baton", "sha256", self.stamp)
        self._is_remembered = self.size_bytes >= _SMALL_BYTES and not is_in_memory(path)
        self.sha256 = self._remembered_sha256() if self._is_remembered else None
        self.cache_error: OSError | None = None

    def find_sha256(self, count: Callable[[int], None], *, wait: bool) -> None:
        """Hash it, unless another process does. Without `wait`, `sha256` then stays None."""
        if not self._is_remembered:
            self.sha256 = _sha256(self.path, count)
            return
        with contextlib.ExitStack() as stack:
            timeout_s = self.size_bytes / _SLOWEST_BYTES_PER_S if wait else 0
            try:
                self._record.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self._record.with_suffix(".lock"), timeout=timeout_s))
            except TimeoutError:
                if not wait:
                    return
            except (OSError, NotImplementedError):  # the folder is read-only, or its file system has no locks
                pass
            self.sha256 = self._remembered_sha256()
            if self.sha256:
                count(self.size_bytes)
            else:
                self._hash_and_remember(count)

    def _remembered_sha256(self) -> str | None:
        try:
            text = self._record.read_text(errors="replace")
        except OSError:
            return None
        return text if re.fullmatch("[0-9a-f]{64}", text) else None  # a crash may have cut it short

    def _hash_and_remember(self, count: Callable[[int], None]) -> None:
        # A write through a mapping sets the times only if its page has been saved since the last one.
        with self.path.open("rb") as file, contextlib.suppress(OSError):  # a read-only image has nothing to save
            os.fsync(file.fileno())
        # Two writes within one tick leave the same times. After this pause, any further write alters the stamp.
        whole_seconds = self.path.stat().st_ctime_ns % 10**9 == 0
        time.sleep(_COARSE_TICK_S if whole_seconds else _FINE_TICK_S)
        self.sha256 = _sha256(self.path, count)
        if _stamp(self.path) == self.stamp:
            try:
                self._record.write_text(self.sha256)
            except OSError as error:
                self.cache_error = error


def _digest(files: Sequence[_File], report: Report) -> str:
    """Processes that start together share the files out: each takes those that are free, then waits for the rest."""
    counter = Counter(HASHING, report, sum(file.size_bytes for file in files if not file.sha256))
    if counter.total_bytes:
        counter.add(0)  # so that a process that only waits shows why
    with ThreadPoolExecutor(_THREADS, "hash") as threads:
        for wait in (False, True):
            find = functools.partial(_File.find_sha256, count=counter.add, wait=wait)
            list(threads.map(find, [file for file in files if not file.sha256]))
    errors = [file.cache_error for file in files if file.cache_error]
    if errors:
        log.warning("Each start will hash the weights again (%s). Set HF_ASSETS_CACHE to a writable folder.", errors[0])
    return hash_fields(**{file.path.name: str(file.sha256).encode() for file in files}).hex()[:32]


def _sha256(path: Path, count: Callable[[int], None]) -> str:
    sha256 = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while data := file.read(_READ_BYTES):
            sha256.update(data)
            count(len(data))
    return sha256.hexdigest()


def _stamp(path: Path) -> str:
    """The change time catches a write that restores the modification time. The device is left out, as its number
    differs between mounts. The samples are for read-only images, which can give two checkpoints one inode and time.
    """
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        stamp = hashlib.sha256(f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}".encode())
        for index in range(_SAMPLES):
            stamp.update(os.pread(file.fileno(), _SAMPLE_BYTES, status.st_size * index // _SAMPLES))
    return stamp.hexdigest()


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot read the weights in {folder}: {error}") from error
