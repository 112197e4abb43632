"""Pieces of a pool on a device, gathered and scattered on a stream of their own.

That stream and the steps' never wait for each other. A block is offered to a peer only once the step that filled it
has been collected, and a received block joins a step only once its scatter's event has passed.
"""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kv_transfer.fetch import MAX_BATCHES_PER_PEER
from kv_transfer.transports.base import DEVICE_PART_BYTES, TRAILER_BYTES, Staging, TransferError, split_blocks
from kv_transfer.transports.overlap import MAX_PARTS_IN_FLIGHT
from kv_transfer.transports.trailer import check_trailer
from model_engine.kernels.interface import GpuRunnerKernels
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.runners.gpu.stream import Stream
from serving_core.sharding import KVSlice


class GpuBuffers:
    """The pieces of one rank's pool, and the staging for their parts."""

    def __init__(self, cache: GpuKVCache, kernels: GpuRunnerKernels[Any]) -> None:
        self.cache, self.kernels = cache, kernels
        self.stream = Stream(kernels.device, urgent=True)  # a short copy must not queue behind a whole prefill
        self.max_batch_blocks = max(1, DEVICE_PART_BYTES // cache.shape.size_bytes)
        self._staging_bytes = max(DEVICE_PART_BYTES, cache.shape.size_bytes) + TRAILER_BYTES

    def of(self, blocks: Sequence[int], kv_slice: KVSlice | None = None) -> "GpuBlockBatch":
        assert blocks
        if kv_slice is None:
            return GpuBlockBatch(self, blocks, None)
        layers = slice(kv_slice.layers.start, kv_slice.layers.stop)
        heads = slice(kv_slice.heads.start, kv_slice.heads.stop)
        return GpuBlockBatch(self, blocks, self.cache.data[layers, :, :, heads].movedim(2, 0))

    def expect(self, blocks: Sequence[int]) -> None:
        """A device's pool is all resident."""

    def prepare(self) -> None:
        """Compile the copies, and leave staging in torch's allocators: asking the driver for it can stall a step."""
        with self.stream.current():
            held = [(self.on_device(1), self.on_host(1)) for _ in range(MAX_BATCHES_PER_PEER * MAX_PARTS_IN_FLIGHT)]
            block = torch.zeros(1, dtype=torch.int32, device=self.stream.device)
            staging = self.on_device(self.cache.shape.size_bytes)
            self.kernels.gather(self.cache, block, staging)
            self.kernels.scatter(self.cache, block, staging)
        self.stream.record_event().wait()
        del held

    # Staging always has the largest size. So the allocators hand out the same few buffers, which UCX registers once.

    def on_device(self, size_bytes: int) -> Tensor:
        assert size_bytes <= self._staging_bytes
        return torch.empty(self._staging_bytes, dtype=torch.uint8, device=self.stream.device)[:size_bytes]

    def on_host(self, size_bytes: int) -> Tensor:
        assert size_bytes <= self._staging_bytes
        return self.stream.host_buffer(self._staging_bytes, dtype=torch.uint8)[:size_bytes]


class GpuBlockBatch:
    """UCX and NCCL write to a blank outside the stream. So no staging is let go before the stream is done with it."""

    def __init__(self, pool: GpuBuffers, blocks: Sequence[int], kv_slice: Tensor | None) -> None:
        """`cut` is a view of every block, as [block, layer, keys or values, head, ...]."""
        self._pool = pool
        self._blocks = blocks
        self._cut = kv_slice
        self._block_bytes = pool.cache.shape.size_bytes if kv_slice is None else kv_slice.nbytes // len(kv_slice)
        self.size_bytes = len(blocks) * self._block_bytes

    def split(self, most_bytes: int) -> Sequence["GpuBlockBatch"]:
        parts = split_blocks(self._blocks, self._block_bytes, most_bytes)
        return [GpuBlockBatch(self._pool, blocks, self._cut) for blocks in parts]

    async def read(self) -> Sequence[memoryview]:
        host = self._pool.on_host(self.size_bytes)
        await self._download(host)
        return [host.numpy().data]

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[Sequence[memoryview]]:
        host = self._pool.on_host(self.size_bytes)
        yield [host.numpy().data]
        await self._upload(host)

    async def gather(self, staging: Staging) -> None:
        with self._issuing():
            self._gather(_as_tensor(staging))
        await self._pool.stream.record_event().reached()

    async def scatter(self, staging: Staging) -> None:
        with self._issuing():
            self._scatter(_as_tensor(staging))
        await self._pool.stream.record_event().reached()

    async def pack(self, trailer: bytes, *, on_host: bool = False) -> Staging:
        if on_host:
            host = self._pool.on_host(self.size_bytes + TRAILER_BYTES)
            await self._download(host[:-TRAILER_BYTES])
            host.numpy().data[-TRAILER_BYTES:] = trailer
            return host.numpy()
        with self._issuing():
            staging = self._pool.on_device(self.size_bytes + TRAILER_BYTES)
            self._gather(staging[:-TRAILER_BYTES])
            staging[-TRAILER_BYTES:] = self._pool.stream.upload(np.array(list(trailer), np.uint8))
        await self._pool.stream.record_event().reached()
        return staging

    def empty_staging(self, *, on_host: bool = False) -> Staging:
        if on_host:
            return self._pool.on_host(self.size_bytes + TRAILER_BYTES).numpy()
        with self._issuing():
            return self._pool.on_device(self.size_bytes + TRAILER_BYTES)

    async def unpack(self, staging: Staging, trailer: bytes) -> None:
        if isinstance(staging, np.ndarray):
            check_trailer(staging[-TRAILER_BYTES:].tobytes(), trailer)
            await self._upload(torch.from_numpy(staging[:-TRAILER_BYTES]))
            return
        with self._issuing():
            found = self._pool.stream.host_buffer(TRAILER_BYTES, dtype=torch.uint8)
            found.copy_(staging[-TRAILER_BYTES:], non_blocking=True)
            self._scatter(staging[:-TRAILER_BYTES])
        await self._pool.stream.record_event().reached()
        check_trailer(found.numpy().tobytes(), trailer)

    async def _download(self, host: Tensor) -> None:
        with self._issuing():
            staging = self._pool.on_device(self.size_bytes)
            self._gather(staging)
            host.copy_(staging, non_blocking=True)
        await self._pool.stream.record_event().reached()

    async def _upload(self, host: Tensor) -> None:
        with self._issuing():
            staging = self._pool.on_device(self.size_bytes)
            staging.copy_(host, non_blocking=True)
            self._scatter(staging)
        await self._pool.stream.record_event().reached()

    def _gather(self, staging: Tensor) -> None:
        blocks = self._pool.stream.upload(np.array(self._blocks, np.int32))
        if self._cut is None:
            self._pool.kernels.gather(self._pool.cache, blocks, staging)
        else:  # `cut[blocks]`, with no temporary of the part's size
            torch.ops.aten.index.Tensor_out(self._cut, [blocks], out=_shaped_like(self._cut, staging))

    def _scatter(self, staging: Tensor) -> None:
        blocks = self._pool.stream.upload(np.array(self._blocks, np.int32))
        if self._cut is None:
            self._pool.kernels.scatter(self._pool.cache, blocks, staging)
        else:
            self._cut[blocks] = _shaped_like(self._cut, staging)

    @contextlib.contextmanager
    def _issuing(self) -> Iterator[None]:
        try:
            with self._pool.stream.current():
                yield
        except torch.OutOfMemoryError:
            raise TransferError("the GPU has no memory left to stage a piece. Lower --gpu-memory-fraction.") from None


def _as_tensor(staging: Staging) -> Tensor:
    """On a CPU, shared staging is a NumPy array."""
    return torch.from_numpy(staging) if isinstance(staging, np.ndarray) else staging


def _shaped_like(kv_slice: Tensor, staging: Tensor) -> Tensor:
    return staging.view(kv_slice.dtype).view(-1, *kv_slice.shape[1:])
