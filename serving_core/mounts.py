"""What kind of file system a path is on."""

from pathlib import Path

import psutil

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def is_in_memory(path: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    for folder in (path, *path.parents):
        if folder in mounts:
            return mounts[folder] in _IN_MEMORY
    return False
