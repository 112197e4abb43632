"""Large host buffers: zeroed, aligned, on huge pages where the system has them, and resident only once touched."""

import contextlib
import mmap

import torch
from torch import Tensor


def allocate_bytes(size_bytes: int) -> Tensor:
    region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        with contextlib.suppress(OSError):
            region.madvise(advice)
    return torch.frombuffer(region, dtype=torch.uint8)


class Arena:
    """Allocates neighbouring tensors, so that a model's matrices share huge pages."""

    _REGION_BYTES = 256 << 20
    _ALIGN_BYTES = 64

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size_bytes = count * dtype.itemsize
        if size_bytes > len(self._rest):
            self._rest = allocate_bytes(max(size_bytes, self._REGION_BYTES))
        taken = self._rest[:size_bytes]
        padding_bytes = -size_bytes % self._ALIGN_BYTES
        self._rest = self._rest[size_bytes + padding_bytes :]
        return taken.view(dtype)
