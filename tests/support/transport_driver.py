"""The near end of the transport tests: starts a peer process, and tells it what to send and receive."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import sys
from collections import defaultdict
from pathlib import Path

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.base import TRANSFER_ID_BYTES
from tests.support.transport_peer import payload


class Peer:
    def __init__(self, process, ours):
        self.process, self._ours, self._said = process, ours, defaultdict(asyncio.Queue)
        self._listener = asyncio.create_task(self._listen())

    async def _listen(self):
        async for line in self.process.stdout:
            if line.startswith(b'["'):
                name, word = json.loads(line)
                self._said[name].put_nowait(word)

    def _tell(self, *words):
        self.process.stdin.write(json.dumps(words).encode() + b"\n")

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
async def started_peer(transport, program="tests.support.transport_peer"):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", program, transport.name),
        cwd=Path(__file__).parents[2],
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        peer = Peer(process, transport)
        peer.address = bytes.fromhex(await peer.hear("address"))
        yield peer
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def scattered(buffer):
    view, third = memoryview(buffer), len(buffer) // 3
    return HostBatch([view[:third], view[third:]])


async def receives_whole(transport, peer, sizes):
    transfer_id = await peer.open("sending", sizes)
    async with transport.receiving(transfer_id, peer.address) as receive:
        for piece, size in enumerate(sizes):
            await receive(scattered(buffer := bytearray(size)))
            if buffer != payload(transfer_id, piece, size):
                return False
    return await peer.hear(transfer_id) != "failed"


async def sends_whole(transport, peer, sizes):
    transfer_id, digest = secrets.token_bytes(TRANSFER_ID_BYTES), hashlib.sha256()
    async with transport.sending(transfer_id, peer.address) as send:
        await peer.open("receiving", sizes, transfer_id)
        for piece, size in enumerate(sizes):
            digest.update(buffer := bytearray(payload(transfer_id, piece, size)))
            await send(scattered(buffer))
            buffer[:] = bytes(size)  # it is ours again
    return await peer.hear(transfer_id) == digest.hexdigest()
