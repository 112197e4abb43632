"""The contract of `Transport`, for every transport, against a peer in another process."""

import asyncio
import hashlib
import secrets
import signal

import pytest
import pytest_asyncio

from kv_transfer.host_pieces import HostPiece
from kv_transfer.transport import TRANSFER_ID_BYTES, TransferError
from tests.support.transport_driver import receives_whole, sends_whole, started_peer
from tests.support.transport_peer import open_named

pytestmark = pytest.mark.asyncio(loop_scope="module")  # ucxx belongs to the first loop that it sees

LARGE = 32 << 20  # more than the sockets can buffer


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["tcp", "ipc", "ucx", "nccl"])
async def transport(request):
    transport = await open_named(request.param)
    assert transport.name == request.param
    yield transport
    await transport.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def peer(transport):
    async with started_peer(transport) as peer:
        yield peer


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
        # Over ipc only the receiver copies, so there the sender learns that nothing was taken.
        assert (await peer.hear(transfer_id) == "failed") == (transport.name == "ipc")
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
    async with started_peer(transport) as lost:
        incoming, outgoing = await lost.open("sending", [9, LARGE], allowed=1), secrets.token_bytes(TRANSFER_ID_BYTES)
        async with (
            transport.receiving(incoming, lost.address) as receive,
            transport.sending(outgoing, lost.address) as send,
        ):
            await lost.open("receiving", [100_000, LARGE], outgoing, allowed=1)
            await receive(HostPiece([memoryview(bytearray(9))]))
            await send(HostPiece([memoryview(bytes(100_000))]))
            lost.process.send_signal(fault)
            for move in (receive, send):
                with pytest.raises((TransferError, TimeoutError)):
                    await asyncio.wait_for(move(HostPiece([memoryview(bytearray(LARGE))])), 0.3)
        assert await receives_whole(transport, peer, [1 << 20])
        assert await sends_whole(transport, peer, [1 << 20])
