"""Times the link between two workers, with scratch blocks that no request can find."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Protocol

import grpc

from kv_transfer.fetch import Fetcher
from kv_transfer.transports.base import TransferError
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import Channels, Context, check_identity

DEADLINE_S = 30.0
_MAX_BYTES = 64 << 20
_MAX_POOL_SHARE = 1 / 16  # as scratch blocks evict cached ones
_ROUNDS = 3  # the first also pays for connecting, and for touching the memory


class ScratchPool(Protocol):
    """What a probe needs of its worker's block pool."""

    def reserve(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], /) -> int | None: ...

    def expose(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], /) -> None:
        """Let a peer fetch the table's blocks by these hashes, for as long as it is held."""

    def unpin(self, block_table: BlockTable) -> None: ...


class ProbeService:
    """The gRPC service `Probe`. `Measure` runs on the receiver, and calls `Offer` on the sender."""

    def __init__(self, me: pb.WorkerInfo, pool: ScratchPool, fetcher: Fetcher, channels: Channels) -> None:
        self._me = me
        self._pool = pool
        self._fetcher = fetcher
        self._channels = channels

    async def Offer(self, peer: pb.Peer, context: Context) -> None:
        await check_identity(self._me, peer.id, context)
        with self._scratch() as (block_table, block_hashes):
            self._pool.expose(block_table, block_hashes)
            await context.write(pb.FetchEvent.BlockBatch(block_hashes=block_hashes))
            await asyncio.sleep(DEADLINE_S)

    async def Measure(self, request: pb.MeasureRequest, context: Context) -> pb.Bandwidth:
        await check_identity(self._me, request.worker_id, context)
        source = request.source
        times_s = []
        offer = stubs.ProbeStub(self._channels.to(source.id, source.address)).Offer(source, timeout=DEADLINE_S)
        try:
            with self._scratch() as (block_table, _):
                offered = await offer.read()
                block_hashes = offered.block_hashes[: len(block_table.blocks)]
                if not block_hashes:
                    await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "a KV pool is full")
                for _ in range(_ROUNDS):
                    start_s = time.monotonic()
                    fetched = await self._fetcher.fetch(source, block_hashes, block_table.blocks)
                    times_s.append(time.monotonic() - start_s)
        except grpc.aio.AioRpcError as error:
            await context.abort(grpc.StatusCode.ABORTED, f"gRPC to {source.address}: {error.details()}")
        except TransferError as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        finally:
            offer.cancel()
        return pb.Bandwidth(
            size_bytes=len(block_hashes) * self._me.block_bytes,
            seconds=min(times_s),
            transport=fetched.transport,
            reason=fetched.reason,
        )

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[tuple[BlockTable, list[BlockHash]]]:
        """Yield some blocks and a random hash for each. If the pool is full, both are empty."""
        max_blocks = int(self._me.blocks_total * _MAX_POOL_SHARE)
        count = max(1, min(_MAX_BYTES // self._me.block_bytes, max_blocks))
        block_hashes = [secrets.token_bytes(32) for _ in range(count)]
        block_table = BlockTable()
        try:
            if self._pool.reserve(block_table, block_hashes) is None:
                block_hashes = []
            yield block_table, block_hashes
        finally:
            self._pool.unpin(block_table)
