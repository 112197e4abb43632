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

from kv_transfer.fetch import PIECES_A_PEER
from kv_transfer.seal import SEAL_BYTES, check_seal
from kv_transfer.transport import Staging, TransferError
from model_engine.device.cache import DeviceCache
from model_engine.device.stream import Stream
from model_engine.kernels.interface import DeviceKernels
from serving_core.sharding import Cut

_PIECE_BYTES = 32 << 20
_PEERS_PREPARED_FOR = 2


class DevicePieces:
    def __init__(self, cache: DeviceCache, kernels: DeviceKernels[Any]) -> None:
        self.cache, self.kernels = cache, kernels
        self.stream = Stream(kernels.device, urgent=True)  # a short copy must not queue behind a whole prefill
        self.most_blocks = max(1, _PIECE_BYTES // cache.shape.size_bytes)

    def of(self, blocks: Sequence[int], cut: Cut | None = None) -> "DevicePiece":
        assert 0 < len(blocks) <= self.most_blocks
        return DevicePiece(self, blocks, cut)

    def expect(self, blocks: Sequence[int]) -> None:
        """A device's pool is all resident."""

    def prepare(self) -> None:
        """Compile the copies, and leave staging in torch's allocators: asking the driver for it can stall a step."""
        with self.stream.current():
            held = [(self.on_device(1), self.on_host(1)) for _ in range(_PEERS_PREPARED_FOR * PIECES_A_PEER)]
            block = torch.zeros(1, dtype=torch.int32, device=self.stream.device)
            staging = self.on_device(self.cache.shape.size_bytes)
            self.kernels.gather(self.cache, block, staging)
            self.kernels.scatter(self.cache, block, staging)
        self.stream.mark().wait()
        del held

    # Staging always has the largest size. So the allocators hand out the same few buffers, which UCX registers once.

    def on_device(self, size_bytes: int) -> Tensor:
        most_bytes = self.most_blocks * self.cache.shape.size_bytes + SEAL_BYTES
        return torch.empty(most_bytes, dtype=torch.uint8, device=self.stream.device)[:size_bytes]

    def on_host(self, size_bytes: int) -> Tensor:
        return self.stream.host_buffer(self.most_blocks * self.cache.shape.size_bytes, dtype=torch.uint8)[:size_bytes]


class DevicePiece:
    def __init__(self, pool: DevicePieces, blocks: Sequence[int], cut: Cut | None) -> None:
        self._pool, self._blocks, self._cut = pool, np.array(blocks, np.int32), None
        self._size_bytes = len(blocks) * pool.cache.shape.size_bytes
        if cut is not None:  # as [block, layer, keys or values, head, ...]
            layers, heads = (slice(span.start, span.stop) for span in (cut.layers, cut.heads))
            self._cut = pool.cache.data[layers, :, :, heads].movedim(2, 0)
            self._size_bytes = len(blocks) * self._cut[0].numel() * self._cut.itemsize

    async def read(self) -> Sequence[memoryview]:
        with self._issuing():
            host = self._pool.on_host(self._size_bytes)
            host.copy_(self._gather(self._pool.on_device(self._size_bytes)), non_blocking=True)
        await self._pool.stream.mark().reached()
        return [host.numpy().data]

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[Sequence[memoryview]]:
        host = self._pool.on_host(self._size_bytes)
        yield [host.numpy().data]
        with self._issuing():
            self._scatter(self._pool.on_device(self._size_bytes).copy_(host, non_blocking=True))
        await self._pool.stream.mark().reached()

    async def pack(self, seal: bytes) -> Staging:
        with self._issuing():
            staging = self._gather(self._pool.on_device(self._size_bytes + SEAL_BYTES))
            staging[-SEAL_BYTES:] = self._pool.stream.upload(np.array(list(seal), np.uint8))
        await self._pool.stream.mark().reached()
        return staging if staging.is_cuda else staging.numpy()

    def blank(self) -> Staging:
        # A worker has one transport, so every earlier use of this memory was awaited before it was let go.
        with self._issuing():
            staging = self._pool.on_device(self._size_bytes + SEAL_BYTES)
        return staging if staging.is_cuda else staging.numpy()

    async def unpack(self, staging: Staging, seal: bytes) -> None:
        with self._issuing():
            found = self._pool.stream.host_buffer(SEAL_BYTES, dtype=torch.uint8)
            found.copy_(torch.as_tensor(staging)[-SEAL_BYTES:], non_blocking=True)
            self._scatter(torch.as_tensor(staging))
        await self._pool.stream.mark().reached()
        check_seal(found.numpy().tobytes(), seal)

    def _gather(self, staging: Tensor) -> Tensor:
        blocks, own = self._pool.stream.upload(self._blocks), staging[: self._size_bytes]
        if self._cut is None:
            self._pool.kernels.gather(self._pool.cache, blocks, own)
        else:
            own.view(self._cut.dtype).view(-1, *self._cut.shape[1:]).copy_(self._cut[blocks])
        return staging

    def _scatter(self, staging: Tensor) -> None:
        blocks, own = self._pool.stream.upload(self._blocks), staging[: self._size_bytes]
        if self._cut is None:
            self._pool.kernels.scatter(self._pool.cache, blocks, own)
        else:
            self._cut[blocks] = own.view(self._cut.dtype).view(-1, *self._cut.shape[1:])

    @contextlib.contextmanager
    def _issuing(self) -> Iterator[None]:
        try:
            with self._pool.stream.current():
                yield
        except torch.OutOfMemoryError:
            raise TransferError("the GPU has no memory left to stage a piece. Lower --gpu-memory-fraction.") from None
