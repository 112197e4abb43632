"""The near end of the transport tests: starts a peer process, and tells it what to send and receive."""

import asyncio
import contextlib
import hashlib
import json
import multiprocessing
import os
import random
import runpy
import secrets
import signal
import socket
import sys
from collections import defaultdict

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.base import TRANSFER_ID_BYTES
from tests.support.waiting import until

_PLAIN_PEER = "tests.support.transport_peer"

# Plain peers are forked from a process that has done the imports, which take longer than most tests.
_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(
    ["kv_transfer.transports.factory", "kv_transfer.transports.nccl.transport", "uvloop"]
)


def payload(transfer_id, batch, size):
    return random.Random(transfer_id + bytes([batch])).randbytes(size)


def _run_peer(program, transport_name, connection):
    sys.argv = [program, transport_name]
    sys.stdin = connection.makefile("r")
    sys.stdout = connection.makefile("w")
    runpy.run_module(program, run_name="__main__")


class PeerProcess:
    def __init__(self, program, transport_name, connection):
        # Any other program starts afresh, as it may depend on variables that torch reads on import.
        context = _FORKSERVER if program == _PLAIN_PEER else multiprocessing.get_context("spawn")
        self._process = context.Process(target=_run_peer, args=[program, transport_name, connection])
        self._process.start()
        self.pid = self._process.pid

    def send_signal(self, number):
        if self._process.is_alive():
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    async def wait(self):
        await until(lambda: not self._process.is_alive())


class Peer:
    def __init__(self, process, reader, writer, ours):
        self.process = process
        self._reader = reader
        self._writer = writer
        self._ours = ours
        self._said = defaultdict(asyncio.Queue)
        self._listener = asyncio.create_task(self._listen())

    async def _listen(self):
        with contextlib.suppress(ConnectionError):  # it was killed with a command unread
            async for line in self._reader:
                if line.startswith(b'["'):
                    name, word = json.loads(line)
                    self._said[name].put_nowait(word)

    def _tell(self, *words):
        self._writer.write(json.dumps(words).encode() + b"\n")

    async def hear(self, name):
        said = asyncio.ensure_future(self._said[name if isinstance(name, str) else name.hex()].get())
        try:
            await asyncio.wait([said, self._listener], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(0)  # for its last words
            assert said.done(), "the peer has ended"
            return said.result()
        finally:
            said.cancel()

    async def open(self, verb, sizes, transfer_id=None, allowed=None):
        transfer_id = transfer_id or secrets.token_bytes(TRANSFER_ID_BYTES)
        self._tell(verb, transfer_id.hex(), self._ours.address.hex(), sizes)
        assert await self.hear(transfer_id) == "open"
        for _ in sizes[:allowed]:
            self.allow(transfer_id)
        return transfer_id

    def allow(self, transfer_id):
        self._tell("allow", transfer_id.hex())


@contextlib.asynccontextmanager
async def started_peer(transport, program=_PLAIN_PEER):
    ours, theirs = socket.socketpair()
    with theirs:
        process = PeerProcess(program, transport.name, theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        peer = Peer(process, reader, writer, transport)
        peer.address = bytes.fromhex(await peer.hear("address"))
        yield peer
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        writer.close()


def scattered(buffer):
    view, third = memoryview(buffer), len(buffer) // 3
    return HostBatch([view[:third], view[third:]])


async def receives_whole(transport, peer, sizes):
    transfer_id = await peer.open("sending", sizes)
    async with transport.receiving(transfer_id, peer.address) as receive:
        for batch, size in enumerate(sizes):
            await receive(scattered(buffer := bytearray(size)))
            if buffer != payload(transfer_id, batch, size):
                return False
    return await peer.hear(transfer_id) != "failed"


async def sends_whole(transport, peer, sizes):
    transfer_id, digest = secrets.token_bytes(TRANSFER_ID_BYTES), hashlib.sha256()
    async with transport.sending(transfer_id, peer.address) as send:
        await peer.open("receiving", sizes, transfer_id)
        for batch, size in enumerate(sizes):
            digest.update(buffer := bytearray(payload(transfer_id, batch, size)))
            await send(scattered(buffer))
            buffer[:] = bytes(size)  # it is ours again
    return await peer.hear(transfer_id) == digest.hexdigest()
