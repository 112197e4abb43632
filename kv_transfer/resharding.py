"""A transfer between two workers, as one between each pair of their ranks that have a part of the blocks in common.

At TP 2 to PP 2 that is four: each sender's heads, in each receiver's layers. The bytes go from rank to rank, and rank 0
only says which blocks are next. Between two lone ranks it is the plain transfer.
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

from kv_transfer.offload import OffloadStore
from kv_transfer.transports.base import TRANSFER_ID_BYTES, KVBuffers, OpenTransfer, TransferError, Transport
from kv_transfer.transports.overlap import run_together
from serving_core.kv.block_pool import OffloadOp
from serving_core.rpc import baton_pb2 as pb
from serving_core.sharding import KVSlice, ParallelConfig, Shard

# At most. A piece costs a gRPC message, an order to each rank, and a pause in the pipeline. But a short transfer may
# have to wait for a whole piece of a long one.
PARTS_A_PIECE = 4


class RankTransfers(Protocol):
    def open(self, strand: pb.ShardTransfer) -> AbstractAsyncContextManager[OpenTransfer]:
        """Under the contract of `Transport`, with a list of blocks for a piece."""


@dataclass(frozen=True)
class LocalRank:
    transport: Transport
    kv_buffers: KVBuffers
    tier: OffloadStore | None = None

    @contextlib.asynccontextmanager
    async def open(self, strand: pb.ShardTransfer) -> AsyncIterator[OpenTransfer]:
        if strand.offload_slots and self.tier:
            yield OpenTransfer(
                functools.partial(self.tier.copy, offload_slots=strand.offload_slots, is_save=strand.sends), "offload"
            )
            return
        kv_slice = KVSlice(range(*strand.layers), range(*strand.heads)) if strand.layers else None
        opening = self.transport.sending if strand.sends else self.transport.receiving
        async with opening(strand.id, strand.peer) as transfer:
            yield replace(transfer, move=lambda blocks: transfer(self.kv_buffers.of(blocks, kv_slice)))


class ReshardingTransport:
    """It is a worker's `Transport`, and its `KVBuffers` too: here a piece is only a list of blocks."""

    def __init__(self, name: str, ranks: Sequence[RankTransfers], spread: pb.RankLayout, part_blocks: int) -> None:
        self.name = name
        self.address = spread.SerializeToString()
        self.max_batch_blocks = PARTS_A_PIECE * part_blocks
        self._ranks, self._spread = ranks, spread

    def of(self, blocks: Sequence[int], kv_slice: KVSlice | None = None) -> Any:
        return list(blocks)

    def expect(self, blocks: Sequence[int]) -> None:
        if isinstance(own := self._ranks[0], LocalRank):
            own.kv_buffers.expect(blocks)

    def sending(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[OpenTransfer]:
        return self._open(transfer_id, peer, sends=True)

    def receiving(self, transfer_id: bytes, peer: bytes) -> AbstractAsyncContextManager[OpenTransfer]:
        return self._open(transfer_id, peer, sends=False)

    async def offload(self, move: OffloadOp) -> None:
        """Each rank moves its own part of the blocks."""
        strand = pb.ShardTransfer(
            id=secrets.token_bytes(TRANSFER_ID_BYTES), sends=move.is_save, offload_slots=move.offload_slots
        )

        async def on(rank: RankTransfers) -> None:
            async with rank.open(strand) as carry:
                await carry(move.blocks)

        await run_together([on(rank) for rank in self._ranks])

    async def close(self) -> None:
        """Each rank closes its own transport."""

    @contextlib.asynccontextmanager
    async def _open(self, transfer_id: bytes, peer: bytes, *, sends: bool) -> AsyncIterator[OpenTransfer]:
        ours, theirs, moves = self._spread, _read_spread(peer), []
        async with contextlib.AsyncExitStack() as stack:
            for index, (source, target, kv_slice) in enumerate(strands(*((ours, theirs) if sends else (theirs, ours)))):
                own, other = (source, target) if sends else (target, source)
                name = hashlib.sha256(transfer_id + b"%d" % index).digest()[:TRANSFER_ID_BYTES]
                strand = pb.ShardTransfer(id=name, peer=theirs.addresses[other], sends=sends)
                if part := kv_slice.within(_cuts(ours)[own]):
                    strand.layers[:], strand.heads[:] = ([span.start, span.stop] for span in (part.layers, part.heads))
                moves.append(await stack.enter_async_context(self._ranks[own].open(strand)))
            yield OpenTransfer(
                lambda blocks: run_together([move(blocks) for move in moves]),
                "+".join(sorted({move.transport for move in moves})),
                "; ".join(sorted({move.reason for move in moves if move.reason})),
            )


def strands(senders: pb.RankLayout, receivers: pb.RankLayout) -> Iterator[tuple[int, int, KVSlice]]:
    """Sender, receiver and what crosses. Ranks that keep the same head take turns to send it."""
    keepers: dict[KVSlice, list[int]] = {}
    for rank, kv_slice in enumerate(_cuts(senders)):
        keepers.setdefault(kv_slice, []).append(rank)
    for target, wanted in enumerate(_cuts(receivers)):
        for kept, ranks in keepers.items():
            if common := kept & wanted:
                yield ranks[target % len(ranks)], target, common


def _cuts(spread: pb.RankLayout) -> list[KVSlice]:
    degree = ParallelConfig(spread.tp, len(spread.addresses) // spread.tp)
    return [Shard(degree, rank).kv_slice(spread.layers, spread.kv_heads) for rank in range(degree.ranks)]


def _read_spread(address: bytes) -> pb.RankLayout:
    with contextlib.suppress(DecodeError):
        if (spread := pb.RankLayout.FromString(address)).tp and len(spread.addresses) >= spread.tp:
            return spread
    raise TransferError("the peer's address does not list its ranks")
