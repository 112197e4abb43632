"""Rank 0's hold on another rank's transfers, and that rank's end of it. Each order gets exactly one reply."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Sequence

from kv_transfer.resharding import RankTransfers
from kv_transfer.transports.base import OpenTransfer, TransferError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.framing import framed, read_framed

_ENDED = pb.RankReply(failure="a rank has ended")


class RemoteRank:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer, self._numbers = writer, itertools.count()
        self._replies: dict[int, asyncio.Future[pb.RankReply]] = {}
        self._reading = asyncio.create_task(self._read(reader))

    @contextlib.asynccontextmanager
    async def open(self, strand: pb.ShardTransfer) -> AsyncIterator[OpenTransfer]:
        async def move(blocks: Sequence[int]) -> None:
            await self._order(pb.RankCommand(shard_id=strand.id, blocks=blocks))

        try:
            opened = await self._order(pb.RankCommand(shard_id=strand.id, open=strand))
            yield OpenTransfer(move, opened.transport, opened.reason)
        finally:
            await self._close(strand.id)

    async def _order(self, order: pb.RankCommand) -> pb.RankReply:
        try:
            reply = await asyncio.shield(self._send(order))
        except asyncio.CancelledError:
            await self._close(order.shard_id)
            raise
        if reply.failure:
            raise TransferError(reply.failure)
        return reply

    async def _close(self, shard_id: bytes) -> None:
        """However often it is cancelled, it returns only once that rank has left the blocks alone."""
        closed, cancelled = self._send(pb.RankCommand(shard_id=shard_id, close=True)), False
        while not closed.done():
            try:
                await asyncio.shield(closed)
            except asyncio.CancelledError:
                cancelled = True
        if cancelled:
            raise asyncio.CancelledError

    def _send(self, order: pb.RankCommand) -> asyncio.Future[pb.RankReply]:
        order.number = next(self._numbers)
        reply = self._replies[order.number] = asyncio.get_running_loop().create_future()
        if self._reading.done():
            self._replies.pop(order.number).set_result(_ENDED)
        else:
            self._writer.write(framed(order))
        return reply

    async def _read(self, reader: asyncio.StreamReader) -> None:
        try:
            while reply := await read_framed(reader, pb.RankReply):
                self._replies.pop(reply.number).set_result(reply)
        finally:
            while self._replies:
                self._replies.popitem()[1].set_result(_ENDED)


async def serve_commands(rank: RankTransfers, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Until rank 0 has gone."""
    strands: dict[bytes, tuple[asyncio.Task[None], asyncio.Queue[pb.RankCommand], list[int]]] = {}

    def reply(number: int, failure: str = "") -> None:
        writer.write(framed(pb.RankReply(number=number, failure=failure)))

    async def carry(strand: pb.ShardTransfer, orders: asyncio.Queue[pb.RankCommand], unanswered: list[int]) -> None:
        try:
            async with rank.open(strand) as move:
                opened = pb.RankReply(number=unanswered.pop(0), transport=move.transport, reason=move.reason)
                writer.write(framed(opened))
                while True:
                    await move(list((await orders.get()).blocks))
                    reply(unanswered.pop(0))
        except TransferError as error:
            while unanswered:
                reply(unanswered.pop(0), str(error))

    def start(order: pb.RankCommand) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del strands[order.shard_id]
            for number in unanswered:
                reply(number, "the transfer was closed")

        orders, unanswered = asyncio.Queue[pb.RankCommand](), [order.number]
        (task := tasks.create_task(carry(order.open, orders, unanswered))).add_done_callback(ended)
        strands[order.shard_id] = task, orders, unanswered

    async with asyncio.TaskGroup() as tasks:
        while order := await read_framed(reader, pb.RankCommand):
            if order.HasField("open"):
                start(order)
            elif order.shard_id not in strands:
                reply(order.number, "the transfer has ended")
            elif order.close:
                task, number = strands[order.shard_id][0], order.number
                task.add_done_callback(lambda _, number=number: reply(number))  # type: ignore[misc]
                if not task.cancelling():
                    task.cancel()
            else:
                strands[order.shard_id][1].put_nowait(order)
                strands[order.shard_id][2].append(order.number)
        for task, _, _ in strands.values():
            task.cancel()
