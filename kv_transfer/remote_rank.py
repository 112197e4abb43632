"""Lets rank 0 run the transfers of another rank of its worker, over a socket.

`RemoteRank` is rank 0's end and `serve_commands` is the other rank's. A command opens a transfer,
moves a batch of its blocks, or closes it. Each command gets exactly one reply.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from kv_transfer.cancellation import wait_until_done
from kv_transfer.resharding import RankTransfers
from kv_transfer.transports.base import OpenTransfer, TransferError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.framing import framed, read_framed

_RANK_ENDED = pb.RankReply(failure="a rank has ended")


class RemoteRank:
    """`RankTransfers` for a rank in another process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[pb.RankReply]] = {}  # by command number
        self._reading = asyncio.create_task(self._read_replies(reader))

    @contextlib.asynccontextmanager
    async def open(self, shard: pb.ShardTransfer) -> AsyncIterator[OpenTransfer]:
        async def move(blocks: Sequence[int]) -> None:
            await self._call(pb.RankCommand(shard_id=shard.id, blocks=blocks))

        try:
            opened = await self._call(pb.RankCommand(shard_id=shard.id, open=shard))
            yield OpenTransfer(move, opened.transport, opened.reason)
        finally:
            await self._close(shard.id)

    async def _call(self, command: pb.RankCommand) -> pb.RankReply:
        try:
            reply = await asyncio.shield(self._send(command))
        except asyncio.CancelledError:
            await self._close(command.shard_id)
            raise
        if reply.failure:
            raise TransferError(reply.failure)
        return reply

    async def _close(self, shard_id: bytes) -> None:
        """Return only once the other rank has stopped touching the transfer's blocks."""
        await wait_until_done([self._send(pb.RankCommand(shard_id=shard_id, close=True))])

    def _send(self, command: pb.RankCommand) -> asyncio.Future[pb.RankReply]:
        reply: asyncio.Future[pb.RankReply] = asyncio.get_running_loop().create_future()
        if self._reading.done():
            reply.set_result(_RANK_ENDED)
            return reply
        command.number = next(self._numbers)
        self._replies[command.number] = reply
        self._writer.write(framed(command))
        return reply

    async def _read_replies(self, reader: asyncio.StreamReader) -> None:
        try:
            while reply := await read_framed(reader, pb.RankReply):
                self._replies.pop(reply.number).set_result(reply)
        finally:
            for unanswered in self._replies.values():
                unanswered.set_result(_RANK_ENDED)
            self._replies.clear()


async def serve_commands(rank: RankTransfers, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Run rank 0's commands on `rank`, until rank 0 has gone."""
    async with asyncio.TaskGroup() as tasks:
        server = _CommandServer(rank, writer, tasks)
        while command := await read_framed(reader, pb.RankCommand):
            server.handle(command)
        server.cancel_all()


@dataclass
class _Transfer:
    """An open transfer on this rank."""

    task: asyncio.Task[None] = field(init=False)
    batches: asyncio.Queue[list[int]] = field(default_factory=asyncio.Queue)  # still to be moved
    unanswered: deque[int] = field(default_factory=deque)  # numbers of commands, oldest first


class _CommandServer:
    """Runs each transfer in a task of its own, so that a slow one holds up no other."""

    def __init__(self, rank: RankTransfers, writer: asyncio.StreamWriter, tasks: asyncio.TaskGroup) -> None:
        self._rank = rank
        self._writer = writer
        self._tasks = tasks
        self._transfers: dict[bytes, _Transfer] = {}

    def handle(self, command: pb.RankCommand) -> None:
        transfer = self._transfers.get(command.shard_id)
        if command.HasField("open"):
            self._open(command)
        elif transfer is None:
            self._reply(command.number, failure="the transfer has ended")
        elif command.close:
            transfer.task.add_done_callback(lambda _: self._reply(command.number))
            if not transfer.task.cancelling():
                transfer.task.cancel()
        else:
            transfer.batches.put_nowait(list(command.blocks))
            transfer.unanswered.append(command.number)

    def cancel_all(self) -> None:
        for transfer in self._transfers.values():
            transfer.task.cancel()

    def _open(self, command: pb.RankCommand) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._transfers[command.shard_id]
            self._fail_unanswered(transfer, "the transfer was closed")

        transfer = _Transfer()
        transfer.unanswered.append(command.number)
        transfer.task = self._tasks.create_task(self._run(command.open, transfer))
        transfer.task.add_done_callback(forget)
        self._transfers[command.shard_id] = transfer

    async def _run(self, shard: pb.ShardTransfer, transfer: _Transfer) -> None:
        try:
            async with self._rank.open(shard) as move:
                self._reply(transfer.unanswered.popleft(), transport=move.transport, reason=move.reason)
                while True:
                    await move(await transfer.batches.get())
                    self._reply(transfer.unanswered.popleft())
        except TransferError as error:
            self._fail_unanswered(transfer, str(error))

    def _fail_unanswered(self, transfer: _Transfer, failure: str) -> None:
        while transfer.unanswered:
            self._reply(transfer.unanswered.popleft(), failure=failure)

    def _reply(self, number: int, *, failure: str = "", transport: str = "", reason: str = "") -> None:
        reply = pb.RankReply(number=number, failure=failure, transport=transport, reason=reason)
        self._writer.write(framed(reply))
