"""What the ipc transport must do beyond the contract of every transport, over shared memory."""

import asyncio
import gc
import os
import struct
from pathlib import Path

import pytest

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.connections import Listener
from kv_transfer.transports.ipc.mappings import CannotMap
from kv_transfer.transports.ipc.memory import HostMemory
from kv_transfer.transports.ipc.staging import ALIGNMENT, Slots
from kv_transfer.transports.ipc.transport import IpcTransport, MessageType
from kv_transfer.transports.selection import RankTransport
from serving_core.rpc import baton_pb2 as pb
from tests.support.transport_driver import receives_whole, started_peer
from tests.support.transport_parts import HeldBatch, cross, opened
from tests.support.waiting import until

HOST = "127.0.0.1"
STAGING = 4 * ALIGNMENT


@pytest.fixture
async def start():
    started = []

    def start():
        memory = HostMemory()
        memory.staging_bytes = STAGING
        started.append(IpcTransport(HOST, HOST, memory))
        return started[-1]

    yield start
    for transport in started:
        await transport.close()


def shared_regions():
    return sum("memfd:baton-" in line for line in Path("/proc/self/maps").read_text().splitlines())


async def test_a_slow_receiver_loses_its_slot_to_others_and_still_gets_its_own_bytes(start):
    sender, slow, other = start(), start(), start()
    source, target = HeldBatch([b"a" * STAGING]), HeldBatch([bytearray(STAGING)], held=[0])
    async with opened(sender, slow) as (send, receive):
        moving = asyncio.gather(send(source), receive(target))
        await target.begun[0].wait()
        assert await cross(sender, other, b"b" * STAGING) == b"b" * STAGING
        target.release()
        await moving
    assert target.buffers == source.buffers
    assert target.copies == [0, 0]  # the first read the other transfer's bytes


async def test_a_receiver_that_outlasts_its_sender_gets_an_error(start):
    sender, slow = start(), start()
    target = HeldBatch([bytearray(STAGING)], held=[0])
    async with opened(sender, slow) as (send, receive):
        sending = asyncio.ensure_future(send(HeldBatch([b"a" * STAGING])))
        receiving = asyncio.ensure_future(receive(target))
        await target.begun[0].wait()
        sending.cancel()
        await cross(sender, start(), b"b" * STAGING)
        target.release()
        with pytest.raises(TransferError):
            await receiving
    assert target.buffers == [b"b" * STAGING]


async def test_many_transfers_share_a_staging_that_holds_few(start):
    sender, receiver = start(), start()
    blocks = [bytes([index]) * (1 + 97 * index % STAGING) for index in range(60)]
    assert await asyncio.gather(*(cross(sender, receiver, block) for block in blocks)) == blocks
    assert len(receiver.mappings.keepers) == 1


@pytest.mark.slow
async def test_a_dead_peers_memory_is_unmapped_once_no_transfer_uses_it(start):
    ipc = start()
    transport, before = RankTransport("ipc", [ipc]), shared_regions()
    async with started_peer(transport) as peer:
        assert await receives_whole(transport, peer, [9])
        async with transport.receiving(await peer.open("sending", [9], allowed=0), peer.address) as receive:
            peer.process.kill()
            await peer.process.wait()
            with pytest.raises(TransferError) as failure:
                await receive(HostBatch([memoryview(bytearray(9))]))
            assert shared_regions() == before + 1
    await until(lambda: not ipc.mappings.keepers)
    assert shared_regions() == before, f"still mapped, perhaps by the traceback of {failure.value!r}"


@pytest.mark.parametrize(
    ("part", "start_at", "size", "message"),
    [
        (0, 0, 9, "outside its staging"),
        (0, ALIGNMENT + 1, 9, "outside its staging"),
        (0, ALIGNMENT + STAGING, 9, "outside its staging"),
        (0, ALIGNMENT, 10, "another size"),
        (1, ALIGNMENT, 9, "another size"),
        (None, 0, 0, "came short"),
    ],
)
async def test_a_sender_is_held_to_its_staging_and_to_the_batch(start, part, start_at, size, message):
    address, listener = pb.IpcAddress.FromString(start().address), Listener(HOST, HOST)
    address.listener, address.watch_id = listener.address, listener.watch_id
    buffer = bytearray(b"untouched")
    with listener.expecting(bytes(16)) as arrival:
        async with start().receiving(bytes(16), address.SerializeToString()) as receive:
            kind = MessageType.DONE if part is None else MessageType.READY
            (await arrival).send(struct.pack("<BIQQ", kind, part or 0, start_at, size))
            with pytest.raises(TransferError, match=message):
                await receive(HostBatch([memoryview(buffer)]))
    await listener.close()
    assert buffer == b"untouched"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": bytes(16)}, "other bytes"),
        ({"handle": b"%d 0 name" % os.getpid()}, "PID namespace"),
        ({"size_bytes": 1 << 30}, "greater than file size"),
    ],
)
async def test_memory_that_is_not_the_senders_is_refused_at_both_ends(start, change, message):
    sender, receiver = start(), start()
    address = pb.IpcAddress.FromString(sender.address)
    address.MergeFrom(pb.IpcAddress(**change))
    async with sender.sending(bytes(16), receiver.address) as send:
        with pytest.raises(CannotMap, match=message):
            async with receiver.receiving(bytes(16), address.SerializeToString()):
                pass
        with pytest.raises(CannotMap):
            await send(HostBatch([memoryview(b"block")]))


async def test_memory_that_torch_cannot_read_is_refused_and_unmapped(start, monkeypatch):
    def unreadable(memory, data):
        raise RuntimeError("CUDA error: invalid argument")

    sender, receiver = start(), start()
    before = shared_regions()
    monkeypatch.setattr(HostMemory, "read", unreadable)
    async with sender.sending(bytes(16), receiver.address):
        with pytest.raises(CannotMap, match="CUDA error"):
            async with receiver.receiving(bytes(16), sender.address):
                pass
    gc.collect()  # the traceback's view
    assert shared_regions() == before


async def test_the_staging_has_no_name_and_is_its_users_alone(start):
    pid, descriptor, _ = pb.IpcAddress.FromString(start().address).handle.decode().split()
    status = Path(f"/proc/{pid}/fd/{descriptor}").stat()
    assert (status.st_nlink, status.st_mode & 0o777) == (0, 0o600)


async def test_a_block_larger_than_the_staging_says_what_to_change():
    with pytest.raises(TransferError, match="Lower --block-size"):
        await Slots(STAGING).take(STAGING + 1)
