"""Tells whether two processes are on one machine."""

import socket
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def host_id() -> str:
    """The kernel's boot id, which unlike the host's name is the same in every container."""
    return _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else socket.gethostname()
