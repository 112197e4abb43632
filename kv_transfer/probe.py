"""Times the link between two workers, with pool blocks that hold nothing of use and that nobody else can find."""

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
_BYTES, _POOL_SHARE = 64 << 20, 16  # at most; one in so many of the pool's blocks, as they push cached ones out
_ROUNDS = 3  # the first also pays for connecting, and for touching the memory


class Scratch(Protocol):
    def reserve(self, block_table: BlockTable, keys: Sequence[BlockHash]) -> int | None: ...

    def expose(self, block_table: BlockTable, keys: Sequence[BlockHash]) -> None:
        """Let a peer fetch the lease's blocks by these keys, for as long as it is held."""

    def unpin(self, block_table: BlockTable) -> None: ...


class ProbeService:
    def __init__(self, me: pb.WorkerInfo, pool: Scratch, fetcher: Fetcher, channels: Channels) -> None:
        self._me, self._pool, self._fetcher, self._channels = me, pool, fetcher, channels

    async def Offer(self, peer: pb.Peer, context: Context) -> None:
        await check_identity(self._me, peer.id, context)
        with self._scratch() as (block_table, keys):
            self._pool.expose(block_table, keys)
            await context.write(pb.FetchEvent.BlockBatch(block_hashes=keys))
            await asyncio.sleep(DEADLINE_S)

    async def Measure(self, request: pb.MeasureRequest, context: Context) -> pb.Bandwidth:
        await check_identity(self._me, request.worker_id, context)
        source, times_s = request.source, []
        offer = stubs.ProbeStub(self._channels.to(source.id, source.address)).Offer(source, timeout=DEADLINE_S)
        try:
            with self._scratch() as (block_table, _):
                if not (keys := (await offer.read()).block_hashes[: len(block_table.blocks)]):
                    await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "a KV pool is full")
                for _ in range(_ROUNDS):
                    start_s = time.monotonic()
                    fetched = await self._fetcher.fetch(source, keys, block_table.blocks)
                    times_s.append(time.monotonic() - start_s)
        except grpc.aio.AioRpcError as error:
            await context.abort(grpc.StatusCode.ABORTED, f"gRPC to {source.address}: {error.details()}")
        except TransferError as error:
            await context.abort(grpc.StatusCode.ABORTED, str(error))
        finally:
            offer.cancel()
        return pb.Bandwidth(
            size_bytes=len(keys) * self._me.block_bytes,
            seconds=min(times_s),
            transport=fetched.transport,
            reason=fetched.reason,
        )

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[tuple[BlockTable, list[BlockHash]]]:
        """Some blocks, and a random key for each. None of either, if the pool is full."""
        count = max(1, min(_BYTES // self._me.block_bytes, self._me.blocks_total // _POOL_SHARE))
        block_table, keys = BlockTable(), [secrets.token_bytes(32) for _ in range(count)]
        try:
            yield block_table, [] if self._pool.reserve(block_table, keys) is None else keys
        finally:
            self._pool.unpin(block_table)
