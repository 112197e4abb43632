"""The contract of `Transport`, for every transport, against a peer in another process."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import pytest_asyncio

from kv_transfer.choose import open_transport
from kv_transfer.host_pieces import HostPiece
from kv_transfer.transport import TRANSFER_ID_BYTES, TransferError
from tests.support.transport_peer import payload

pytestmark = pytest.mark.asyncio(loop_scope="module")  # ucxx belongs to the first loop that it sees

LARGE = 32 << 20  # more than the sockets can buffer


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
        return await self._said[name if isinstance(name, str) else name.hex()].get()

    async def open(self, verb, sizes, transfer_id=None, allowed=None):
        transfer_id = transfer_id or secrets.token_bytes(TRANSFER_ID_BYTES)
        self._tell(verb, transfer_id.hex(), self._ours.address.hex(), sizes)
        assert await self.hear(transfer_id) == "open"
        for _ in sizes[:allowed]:
            self.allow(transfer_id)
        return transfer_id

    def allow(self, transfer_id):
        self._tell("allow", transfer_id.hex())


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["tcp", "ucx"])
async def transport(request):
    transport = open_transport(request.param, "127.0.0.1", "127.0.0.1")
    assert transport.name == request.param
    yield transport
    await transport.close()


@contextlib.asynccontextmanager
async def started_peer(transport):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.support.transport_peer", transport.name),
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


@pytest_asyncio.fixture(loop_scope="module")
async def peer(transport):
    async with started_peer(transport) as peer:
        yield peer


def scattered(buffer):
    view, third = memoryview(buffer), len(buffer) // 3
    return HostPiece([view[:third], view[third:]])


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


async def test_pieces_arrive_whole_and_in_order(transport, peer):
    sizes = [3, 5 << 20, 4096, 100_001, 3]
    assert await receives_whole(transport, peer, sizes)
    assert await sends_whole(transport, peer, sizes)


async def test_transfers_in_both_directions_do_not_mix(transport, peer):
    moves = [move(transport, peer, [300_000] * 3) for move in (receives_whole, sends_whole) * 8]
    assert all(await asyncio.gather(*moves))


async def test_nothing_lands_after_a_receive_is_cancelled(transport, peer):
    transfer_id, buffer = await peer.open("sending", [50_000], allowed=0), bytearray(50_000)
    async with transport.receiving(transfer_id, peer.address) as receive:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receive(HostPiece([memoryview(buffer)])), 0.05)
        peer.allow(transfer_id)
        assert await peer.hear(transfer_id) != "failed"
        assert await receives_whole(transport, peer, [1 << 20])
    assert not any(buffer)


async def test_an_abandoned_send_does_not_harm_another_transfer(transport, peer):
    abandoned, going_on = (secrets.token_bytes(TRANSFER_ID_BYTES) for _ in range(2))
    async with transport.sending(going_on, peer.address) as send:
        await peer.open("receiving", [1 << 20], going_on)
        with pytest.raises(TimeoutError):
            async with transport.sending(abandoned, peer.address) as stuck:
                await peer.open("receiving", [LARGE], abandoned, allowed=0)
                await asyncio.wait_for(stuck(HostPiece([memoryview(bytes(LARGE))])), 0.1)
        await send(HostPiece([memoryview(bytes(1 << 20))]))
    assert await peer.hear(going_on) == hashlib.sha256(bytes(1 << 20)).hexdigest()
    assert await sends_whole(transport, peer, [1 << 20])


async def test_a_short_piece_is_an_error(transport, peer):
    async with transport.receiving(await peer.open("sending", [20_000]), peer.address) as receive:
        with pytest.raises(TransferError):
            await receive(HostPiece([memoryview(bytearray(30_000))]))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
async def test_a_lost_peer_completes_nothing_and_another_can_be_used(transport, peer, fault):
    incoming, outgoing = await peer.open("sending", [9, LARGE], allowed=1), secrets.token_bytes(TRANSFER_ID_BYTES)
    async with (
        transport.receiving(incoming, peer.address) as receive,
        transport.sending(outgoing, peer.address) as send,
    ):
        await peer.open("receiving", [100_000, LARGE], outgoing, allowed=1)
        await receive(HostPiece([memoryview(bytearray(9))]))
        await send(HostPiece([memoryview(bytes(100_000))]))
        peer.process.send_signal(fault)
        for move in (receive, send):
            with pytest.raises((TransferError, TimeoutError)):
                await asyncio.wait_for(move(HostPiece([memoryview(bytearray(LARGE))])), 0.3)
    async with started_peer(transport) as another:
        assert await receives_whole(transport, another, [1 << 20])
        assert await sends_whole(transport, another, [1 << 20])
