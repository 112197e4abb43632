"""Both ends of the fetch service, which gives a peer the blocks that a worker holds or is computing."""

import asyncio
import contextlib
import secrets
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import grpc

from kv_transfer.transports.base import STALL_S, TRANSFER_ID_BYTES, KVBuffers, TransferError, Transport
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import Channels, Context, paired_call, pairing_with
from serving_core.rpc.convert import transport_family

MAX_BATCHES_PER_PEER = (
    4  # in flight at once. That bounds the staging at both ends, and a stalled peer holds up no other.
)
_IPC_PIECE_FACTOR = 8  # its pieces are so much larger, as they cross in milliseconds and each round trip counts
_FADE = 0.95  # of the measured rate, with each piece
_OUTLIER = 10.0
_GUESSED_BYTES_S = 1e9  # until a transfer has been measured


class BlockStore(Protocol):
    async def pin(self, block_table: BlockTable, keys: Sequence[BlockHash], hold_id: str) -> int:
        """Put the leading blocks of `keys` that are ready into an empty lease, and count them.

        With a `hold_id`, wait for the first. 0: it is not here, or the hold has ended.
        """

    def unpin(self, block_table: BlockTable) -> None: ...

    def holds(self, hold_id: str) -> bool: ...


class FetchService:
    def __init__(self, me: pb.WorkerInfo, store: BlockStore, transport: Transport, batches: KVBuffers) -> None:
        self._me, self._store, self._transport = me, store, transport
        self._batches = batches
        self.sending = 0  # transfers under way
        self._turns = weakref.WeakValueDictionary[bytes, asyncio.Semaphore]()  # by peer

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
        store, keys, block_table = self._store, list(request.block_hashes), BlockTable()
        transfer_id = secrets.token_bytes(TRANSFER_ID_BYTES)
        opened = pb.FetchEvent.Opened(transfer_id=transfer_id, transport_address=self._transport.address)
        turns = self._turns.setdefault(request.transport_address, asyncio.Semaphore(MAX_BATCHES_PER_PEER))
        try:
            async with self._transport.sending(transfer_id, request.transport_address) as send:
                await context.write(pb.FetchEvent(opened=opened))
                max_batch_blocks = self._batches.max_batch_blocks * (
                    _IPC_PIECE_FACTOR if send.transport == "ipc" else 1
                )
                while keys:
                    # The pin keeps the bytes in place while they are read, even if the hold ends meanwhile.
                    if not (count := await store.pin(block_table, keys[:max_batch_blocks], request.hold_id)):
                        if request.partial:
                            return
                        raise TransferError("the hold has ended" if request.hold_id else "a block is not stored here")
                    async with turns:
                        async with asyncio.timeout(STALL_S):
                            await context.write(
                                pb.FetchEvent(batch=pb.FetchEvent.BlockBatch(block_hashes=keys[:count]))
                            )
                        await send(self._batches.of(block_table.blocks))
                    store.unpin(block_table)
                    del keys[:count]
        finally:
            store.unpin(block_table)
        if request.hold_id and not store.holds(request.hold_id):
            raise TransferError("the hold has ended")


@dataclass(frozen=True)
class Fetched:
    """How many blocks a fetch filled, and what carried them."""

    blocks: int
    transport: str
    reason: str


class _Rate:
    """The time that a block has lately taken to come, with gather, crossing and scatter overlapped as they were."""

    def __init__(self) -> None:
        self.total_blocks = 0
        self._blocks = 0.0
        self._seconds = 0.0

    @property
    def block_s(self) -> float | None:
        return self._seconds / self._blocks if self._blocks else None

    def add(self, blocks: int, seconds: float) -> None:
        self.total_blocks += blocks
        self._blocks = _FADE * self._blocks + blocks
        self._seconds = _FADE * self._seconds + seconds


class Fetcher:
    def __init__(
        self,
        me: pb.WorkerInfo,
        transport: Transport,
        channels: Channels,
        pieces: KVBuffers,
        until_writable: Callable[[Sequence[int]], Awaitable[None]] | None = None,
    ) -> None:
        self._until_writable = until_writable
        self._me, self._transport, self._channels, self._pieces = me, transport, channels, pieces
        self._rate = _Rate()
        self._rates = defaultdict[str, _Rate](_Rate)  # by transport
        self._arriving = 0  # pieces
        self.fallbacks = Counter[str]()  # its callers count theirs here

    @property
    def block_s(self) -> float | None:
        """The measured time to receive a block, if any has come."""
        return self._rate.block_s

    def report(self) -> pb.Load:
        size = self._me.block_bytes
        return pb.Load(
            transfer_s=(self.block_s or size / _GUESSED_BYTES_S) / self._me.block_size,
            received={
                name: pb.Received(size_bytes=rate.total_blocks * size, bytes_s=size / rate.block_s)
                for name, rate in self._rates.items()
                if rate.block_s
            },
            received_bytes_s=size / self.block_s if self.block_s else 0,
            fallbacks=self.fallbacks,
        )

    async def fetch(
        self,
        peer: pb.Peer,
        keys: Sequence[BlockHash],
        blocks: Sequence[int],
        hold_id: str = "",
        *,
        partial: bool = False,
    ) -> Fetched:
        """Fill each block with the KV of its key, or raise `TransferError`. Either way, writing has stopped.

        If `partial`, it fills the leading ones that the peer has.
        """
        if self._until_writable:
            await self._until_writable(blocks)
        call = stubs.FetchStub(self._channels.to(peer.id, peer.address)).Fetch(
            pb.FetchRequest(
                pairing=pairing_with(peer.id, self._me),
                block_hashes=keys,
                hold_id=hold_id,
                partial=partial,
                transport=self._transport.name,
                transport_address=self._transport.address,
            )
        )
        try:
            fetched = await self._receive(call, list(keys), blocks)
        except grpc.aio.AioRpcError as error:
            raise TransferError(error.details()) from error
        except TimeoutError:
            raise TransferError(f"the sender stalled for {STALL_S:g} s") from None
        finally:
            call.cancel()
        if fetched.blocks < len(keys) and not partial:
            raise TransferError(f"only {fetched.blocks} of {len(keys)} blocks came")
        return fetched

    @contextlib.contextmanager
    def _timing(self, blocks: int, transport: str) -> Iterator[None]:
        """Pieces that come at once share their time, or a burst would make the link look slow."""
        self._arriving += 1
        start_s, sharers = time.monotonic(), self._arriving
        try:
            yield
            seconds = (time.monotonic() - start_s) / max(sharers, self._arriving)
        finally:
            self._arriving -= 1
        own = self._rates[transport]
        if own.block_s:  # one stall says little of the link
            seconds = min(seconds, _OUTLIER * own.block_s * blocks)
        own.add(blocks, seconds)
        self._rate.add(blocks, seconds)

    async def _receive(self, call: Any, keys: list[BlockHash], blocks: Sequence[int]) -> Fetched:
        filled = 0
        async with contextlib.AsyncExitStack() as stack:
            async with asyncio.timeout(STALL_S):
                if (event := await call.read()) is grpc.aio.EOF or not event.HasField("opened"):
                    raise TransferError("the sender opened no transfer")
                opening = self._transport.receiving(event.opened.transfer_id, event.opened.transport_address)
                receive = await stack.enter_async_context(opening)
            self._pieces.expect(blocks[: self._pieces.max_batch_blocks])
            while (event := await call.read()) is not grpc.aio.EOF:
                end = filled + len(event.batch.block_hashes)
                if end == filled or list(event.batch.block_hashes) != keys[filled:end]:
                    raise TransferError("the sender offered other blocks than those asked for")
                with self._timing(end - filled, receive.transport):
                    await receive(self._pieces.of(blocks[filled:end]))
                filled = end
                self._pieces.expect(blocks[end : end + self._pieces.max_batch_blocks])
        return Fetched(filled, receive.transport, receive.reason)
