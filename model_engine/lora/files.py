"""Reads the files of an adapter's folder, with a limit on their size and on where they may lie."""

import contextlib
import os
import stat
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from serving_core.errors import InvalidAdapter


@dataclass(frozen=True)
class AdapterFolder:
    """With a `root`, no file outside that is read, whether `..` or a link leads there."""

    path: Path  # relative to the root, or absolute
    root: Path | None = None

    def has(self, name: str) -> bool:
        return os.path.exists(self._locate(name))  # noqa: PTH110  # unlike Path.exists, it never raises

    def read(self, name: str, max_bytes: int, advice: str = "") -> memoryview:
        """`advice` is for a file that is too large."""
        try:
            with open(self._locate(name), "rb", opener=_open_without_links) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise InvalidAdapter(f"{name} is not a regular file.")
                if status.st_size > max_bytes:
                    sizes = f"{name} has {status.st_size:,} bytes, over the limit of {max_bytes:,}."
                    raise InvalidAdapter(f"{sizes} {advice}".strip())
                contents = np.empty(status.st_size, np.uint8).data  # a bytearray would be zeroed under the GIL
                return contents[: file.readinto(contents)]
        except OSError as error:
            raise InvalidAdapter(f"Cannot read {self.path / name}: {error.strerror}.") from None

    def _locate(self, name: str) -> Path:
        """The file's path, with every link followed."""
        if "\0" in str(self.path):
            raise InvalidAdapter("The path has a null character.")
        if self.root is None:
            return Path(os.path.realpath(self.path / name))
        root = os.path.realpath(self.root)
        located = Path(os.path.realpath(self.root / self.path / name))
        if not located.is_relative_to(root):
            raise InvalidAdapter(f"{self.path / name} leads out of --lora-dir. Copy the adapter's files into that.")
        return located


def _open_without_links(path: str | Path, flags: int) -> int:
    """A link that has appeared since the path was checked is an error. A pipe is opened without waiting."""
    folder_flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    *folder_names, file_name = Path(path).parts
    with contextlib.ExitStack() as opened:
        folder = None
        for name in folder_names:
            folder = os.open(name, folder_flags, dir_fd=folder)
            opened.callback(os.close, folder)
        return os.open(file_name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
