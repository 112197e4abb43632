"""Both ends of the fetch service, which gives a peer the blocks that a worker holds or is computing.

The receiver asks for blocks by their hashes. The sender answers with a transfer id, and then names
each batch of blocks just before it sends that batch's bytes over the transport.
"""

import asyncio
import contextlib
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from kv_transfer.transfer_rates import TransferRates
from kv_transfer.transports.base import STALL_S, TRANSFER_ID_BYTES, KVBuffers, OpenTransfer, TransferError, Transport
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import Channels, Context, paired_call, pairing_with
from serving_core.rpc.convert import transport_family

# This many batches may be in flight to one peer. That bounds the staging at both ends, and as the
# limit is for each peer, a stalled one holds up no other.
MAX_BATCHES_PER_PEER = 4
# Batches over ipc are this much larger, as they cross in milliseconds and each round trip counts.
_IPC_BATCH_FACTOR = 8


class BlockStore(Protocol):
    """What the sender needs of its worker's block pool."""

    async def pin(self, block_table: BlockTable, block_hashes: Sequence[BlockHash], hold_id: str, /) -> int:
        """Put the leading blocks that are ready into an empty table, and count them.

        With a `hold_id`, wait for the first. 0 means that it is not here, or the hold has ended.
        """

    def unpin(self, block_table: BlockTable) -> None: ...

    def holds(self, hold_id: str) -> bool: ...


class FetchService:
    """The sending end: the gRPC service `Fetch`."""

    def __init__(self, me: pb.WorkerInfo, store: BlockStore, transport: Transport, kv_buffers: KVBuffers) -> None:
        self._me = me
        self._store = store
        self._transport = transport
        self._kv_buffers = kv_buffers
        self._peer_limits = weakref.WeakValueDictionary[bytes, asyncio.Semaphore]()  # by address
        self.sending = 0  # transfers under way

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:
        async with paired_call(self._me, request.pairing, context):
            if transport_family(request.transport) != transport_family(self._transport.name):
                refusal = f"transport is {request.transport!r}, expected {self._transport.name!r}"
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
            self.sending += 1
            try:
                await self._send(request, context)
            except (TransferError, TimeoutError) as error:
                await context.abort(grpc.StatusCode.ABORTED, str(error) or "the receiver stalled")
            finally:
                self.sending -= 1

    async def _send(self, request: pb.FetchRequest, context: Context) -> None:
        transfer_id = secrets.token_bytes(TRANSFER_ID_BYTES)
        opened = pb.FetchEvent.Opened(transfer_id=transfer_id, transport_address=self._transport.address)
        pinned = BlockTable()
        try:
            async with self._transport.sending(transfer_id, request.transport_address) as send:
                await context.write(pb.FetchEvent(opened=opened))
                sent_all = await self._send_batches(request, context, send, pinned)
        finally:
            self._store.unpin(pinned)
        if sent_all and request.hold_id and not self._store.holds(request.hold_id):
            raise TransferError("the hold has ended")

    async def _send_batches(
        self, request: pb.FetchRequest, context: Context, send: OpenTransfer, pinned: BlockTable
    ) -> bool:
        """Send the blocks as they become ready. Returns False if a partial fetch ran out of them."""
        limit = self._peer_limits.setdefault(request.transport_address, asyncio.Semaphore(MAX_BATCHES_PER_PEER))
        max_blocks = self._kv_buffers.max_batch_blocks
        if send.transport == "ipc":
            max_blocks *= _IPC_BATCH_FACTOR

        sent = 0
        while sent < len(request.block_hashes):
            wanted = request.block_hashes[sent : sent + max_blocks]
            # The pin keeps the bytes in place while they are read, even if the hold ends meanwhile.
            count = await self._store.pin(pinned, wanted, request.hold_id)
            if not count:
                if request.partial:
                    return False
                raise TransferError("the hold has ended" if request.hold_id else "a block is not stored here")
            batch = pb.FetchEvent.BlockBatch(block_hashes=wanted[:count])
            async with limit:
                async with asyncio.timeout(STALL_S):
                    await context.write(pb.FetchEvent(batch=batch))
                await send(self._kv_buffers.of(pinned.blocks))
            self._store.unpin(pinned)
            sent += count
        return True


@dataclass(frozen=True)
class Fetched:
    """How many blocks a fetch filled, and what carried them."""

    blocks: int
    transport: str
    reason: str


class Fetcher:
    """The receiving end. It tries each fetch once; what to do after a failure is up to the caller."""

    def __init__(
        self,
        me: pb.WorkerInfo,
        transport: Transport,
        channels: Channels,
        kv_buffers: KVBuffers,
        until_writable: Callable[[Sequence[int]], Awaitable[None]] | None = None,
    ) -> None:
        self._me = me
        self._transport = transport
        self._channels = channels
        self._kv_buffers = kv_buffers
        self._until_writable = until_writable
        self._rates = TransferRates()
        self._batches_arriving = 0
        self.fallbacks = Counter[str]()  # callers count here the fetches that they gave up, by kind

    @property
    def block_s(self) -> float | None:
        """The measured time to receive a block, if any has come."""
        return self._rates.block_s

    def report(self) -> pb.Load:
        """The fields of a load report that describe transfers."""
        load = self._rates.report(self._me.block_bytes, self._me.block_size)
        load.fallbacks.update(self.fallbacks)
        return load

    async def fetch(
        self,
        peer: pb.Peer,
        block_hashes: Sequence[BlockHash],
        blocks: Sequence[int],
        hold_id: str = "",
        *,
        partial: bool = False,
    ) -> Fetched:
        """Fill each block with the KV that has its hash, or raise `TransferError`.

        Either way, nothing writes to the blocks afterwards. With `partial`, it is enough to fill
        the leading blocks that the peer has.
        """
        if self._until_writable:
            await self._until_writable(blocks)
        call = stubs.FetchStub(self._channels.to(peer.id, peer.address)).Fetch(
            pb.FetchRequest(
                pairing=pairing_with(peer.id, self._me),
                block_hashes=block_hashes,
                hold_id=hold_id,
                partial=partial,
                transport=self._transport.name,
                transport_address=self._transport.address,
            )
        )
        try:
            fetched = await self._receive(call, list(block_hashes), blocks)
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from error
        except TimeoutError:
            raise TransferError(f"the sender stalled for {STALL_S:g} s") from None
        finally:
            call.cancel()
        if fetched.blocks < len(block_hashes) and not partial:
            raise TransferError(f"only {fetched.blocks} of {len(block_hashes)} blocks came")
        return fetched

    async def _receive(self, call: Any, block_hashes: list[BlockHash], blocks: Sequence[int]) -> Fetched:
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(STALL_S):
                event = await call.read()
                if event is grpc.aio.EOF or not event.HasField("opened"):
                    raise TransferError("the sender opened no transfer")
                opening = self._transport.receiving(event.opened.transfer_id, event.opened.transport_address)
                receive = await stack.enter_async_context(opening)

            filled = 0
            while True:
                self._kv_buffers.expect(blocks[filled : filled + self._kv_buffers.max_batch_blocks])
                event = await call.read()
                if event is grpc.aio.EOF:
                    return Fetched(filled, receive.transport, receive.reason)
                offered = list(event.batch.block_hashes)
                end = filled + len(offered)
                if not offered or offered != block_hashes[filled:end]:
                    raise TransferError("the sender offered other blocks than those asked for")
                await self._receive_batch(receive, blocks[filled:end])
                filled = end

    async def _receive_batch(self, receive: OpenTransfer, blocks: Sequence[int]) -> None:
        """Batches that arrive at once share their time, or a burst would make the link look slow."""
        self._batches_arriving += 1
        concurrency = self._batches_arriving
        start_s = time.monotonic()
        try:
            await receive(self._kv_buffers.of(blocks))
            concurrency = max(concurrency, self._batches_arriving)
        finally:
            self._batches_arriving -= 1
        seconds = (time.monotonic() - start_s) / concurrency
        self._rates.observe(receive.transport, len(blocks), seconds)
