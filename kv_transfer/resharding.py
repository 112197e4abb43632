"""Splits a transfer between two workers into one for each pair of ranks that keep the same KV.

From TP 2 to PP 2 that makes four shard transfers: each sender's heads, in each receiver's layers.
The bytes go from rank to rank, and rank 0 only says which blocks are next. Between two workers of
one rank each, there is one shard transfer of whole blocks.
"""

import contextlib
import functools
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from kv_transfer.cancellation import run_together
from kv_transfer.offload import OffloadStore
from kv_transfer.transports.base import TRANSFER_ID_BYTES, KVBuffers, OpenTransfer, TransferError, Transport
from serving_core.kv.block_pool import OffloadOp
from serving_core.rpc import baton_pb2 as pb
from serving_core.sharding import KVSlice, ParallelConfig, Shard

# Larger batches are cheaper, as each costs a gRPC message, a command to each rank and a pause in the
# pipeline. But a short transfer may have to wait for a whole batch of a long one.
MAX_PARTS_PER_BATCH = 4


class RankTransfers(Protocol):
    """One rank's transfers, whether that rank is in this process or in another."""

    def open(self, shard: pb.ShardTransfer) -> AbstractAsyncContextManager[OpenTransfer]:
        """It keeps the contract of `Transport`, with a list of blocks in place of a batch."""


@dataclass(frozen=True)
class LocalRank:
    """`RankTransfers` for the rank of this process."""

    transport: Transport
    kv_buffers: KVBuffers
    offload_store: OffloadStore | None = None

    @contextlib.asynccontextmanager
    async def open(self, shard: pb.ShardTransfer) -> AsyncIterator[OpenTransfer]:
        if shard.offload_slots and self.offload_store:
            copy = functools.partial(self.offload_store.copy, offload_slots=shard.offload_slots, is_save=shard.sends)
            yield OpenTransfer(copy, "offload")
            return
        kv_slice = KVSlice(range(*shard.layers), range(*shard.heads)) if shard.layers else None
        opening = self.transport.sending if shard.sends else self.transport.receiving
        async with opening(shard.id, shard.peer) as transfer:
            yield replace(transfer, move=lambda blocks: transfer(self.kv_buffers.of(blocks, kv_slice)))


class ReshardingTransport:
    """All the ranks of a worker as one `Transport`.

    It is also the worker's `KVBuffers`. A batch here is only a list of blocks, as each rank has its
    own bytes.
    """

    def __init__(self, name: str, ranks: Sequence[RankTransfers], layout: pb.RankLayout, part_blocks: int) -> None:
        self.name = name
        self.address = layout.SerializeToString()
        self.max_batch_blocks = MAX_PARTS_PER_BATCH * part_blocks
        self._ranks = ranks
        self._layout = layout

    def of(self, blocks: Sequence[int], kv_slice: KVSlice | None = None) -> Any:
        return list(blocks)

    def expect(self, blocks: Sequence[int]) -> None:
        own = self._ranks[0]
        if isinstance(own, LocalRank):
            own.kv_buffers.expect(blocks)

    def sending(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[OpenTransfer]:
        return self._open(transfer_id, peer, sends=True)

    def receiving(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[OpenTransfer]:
        return self._open(transfer_id, peer, sends=False)

    async def offload(self, op: OffloadOp) -> None:
        """Have each rank save or load its own part of the blocks."""
        shard_id = secrets.token_bytes(TRANSFER_ID_BYTES)
        shard = pb.ShardTransfer(id=shard_id, sends=op.is_save, offload_slots=op.offload_slots)

        async def run_on(rank: RankTransfers) -> None:
            async with rank.open(shard) as copy:
                await copy(op.blocks)

        await run_together([run_on(rank) for rank in self._ranks])

    async def close(self) -> None:
        """Each rank closes its own transport."""

    @contextlib.asynccontextmanager
    async def _open(self, transfer_id: bytes, peer: bytes, *, sends: bool) -> AsyncIterator[OpenTransfer]:
        transfers: list[OpenTransfer] = []

        async def move(blocks: Sequence[int]) -> None:
            await run_together([transfer(blocks) for transfer in transfers])

        async with contextlib.AsyncExitStack() as stack:
            for rank, shard in _plan_shards(transfer_id, self._layout, _parse_layout(peer), sends=sends):
                transfers.append(await stack.enter_async_context(self._ranks[rank].open(shard)))
            transports = sorted({transfer.transport for transfer in transfers})
            reasons = sorted({transfer.reason for transfer in transfers if transfer.reason})
            yield OpenTransfer(move, "+".join(transports), "; ".join(reasons))


def _plan_shards(
    transfer_id: bytes, ours: pb.RankLayout, theirs: pb.RankLayout, *, sends: bool
) -> Iterator[tuple[int, pb.ShardTransfer]]:
    """Each shard transfer, with our rank that runs it. Both workers derive the same ids."""
    our_slices = _kv_slices(ours)
    pairs = _rank_pairs(ours, theirs) if sends else _rank_pairs(theirs, ours)
    for index, (sender, receiver, common) in enumerate(pairs):
        our_rank = sender if sends else receiver
        their_rank = receiver if sends else sender
        shard_id = hashlib.sha256(transfer_id + b"%d" % index).digest()[:TRANSFER_ID_BYTES]
        shard = pb.ShardTransfer(id=shard_id, peer=theirs.addresses[their_rank], sends=sends)
        local = common.within(our_slices[our_rank])
        if local:
            shard.layers[:] = [local.layers.start, local.layers.stop]
            shard.heads[:] = [local.heads.start, local.heads.stop]
        yield our_rank, shard


def _rank_pairs(senders: pb.RankLayout, receivers: pb.RankLayout) -> Iterator[tuple[int, int, KVSlice]]:
    """Yield (sender, receiver, what crosses). Ranks with the same head share out its receivers."""
    replicas: dict[KVSlice, list[int]] = {}
    for rank, kept in enumerate(_kv_slices(senders)):
        replicas.setdefault(kept, []).append(rank)
    for receiver, wanted in enumerate(_kv_slices(receivers)):
        for kept, ranks in replicas.items():
            common = kept & wanted
            if common:
                yield ranks[receiver % len(ranks)], receiver, common


def _kv_slices(layout: pb.RankLayout) -> list[KVSlice]:
    """What each rank keeps."""
    config = ParallelConfig(tp=layout.tp, pp=len(layout.addresses) // layout.tp)
    return [Shard(config, rank).kv_slice(layout.layers, layout.kv_heads) for rank in range(config.ranks)]


def _parse_layout(address: bytes) -> pb.RankLayout:
    with contextlib.suppress(DecodeError):
        layout = pb.RankLayout.FromString(address)
        if 0 < layout.tp <= len(layout.addresses):
            return layout
    raise TransferError("the peer's address does not list its ranks")
