"""What the process-group transport must do beyond the contract of every transport."""

import asyncio
import signal
import threading

import psutil
import pytest

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.nccl.backends import Gloo
from kv_transfer.transports.nccl.control_link import _MESSAGE, MessageType
from kv_transfer.transports.nccl.device_lock import DeviceLock
from kv_transfer.transports.nccl.transport import ProcessGroupTransport
from kv_transfer.transports.selection import RankTransport
from tests.support.transport_driver import receives_whole, sends_whole, started_peer
from tests.support.transport_parts import cross
from tests.support.waiting import until

HOST = "127.0.0.1"


@pytest.fixture
async def start():
    opened = []

    def start(backend=None):
        opened.append(ProcessGroupTransport(HOST, HOST, backend or Gloo(HOST), DeviceLock()))
        return opened[-1]

    yield start
    for transport in opened:
        await transport.close()
    assert not any(thread.name == "process group" for thread in threading.enumerate())


def shorten_deadline(link):
    """Its peer is frozen, so there is no need to wait out a deadline that allows for a busy machine."""
    link.deadline_s = 0.1
    # The read under way has the old deadline. A last heartbeat ends that read.
    link._reader.feed_data(_MESSAGE.pack(MessageType.HEARTBEAT, b"", 0))


@pytest.mark.slow
async def test_a_frozen_or_dead_peer_ends_its_groups_and_new_ones_form(start):
    groups = start()
    transport = RankTransport("nccl", [groups])
    async with started_peer(transport) as peer:
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            assert await receives_whole(transport, peer, [9]) and await sends_whole(transport, peer, [9])
            assert len(groups.links) == 2
            async with transport.receiving(await peer.open("sending", [9], allowed=0), peer.address) as receive:
                peer.process.send_signal(fault)
                if fault == signal.SIGSTOP:
                    await until(lambda: psutil.Process(peer.process.pid).status() == psutil.STATUS_STOPPED)
                    for link in groups.links:
                        shorten_deadline(link)
                with pytest.raises(TransferError, match="silent" if fault == signal.SIGSTOP else "has gone"):
                    await receive(HostBatch([memoryview(bytearray(9))]))
            await until(lambda: not groups.links)
            if fault == signal.SIGSTOP:
                peer.process.send_signal(signal.SIGCONT)
                await peer.open("sending", [])  # an answer, so it has seen its sockets closed
        with pytest.raises(TransferError, match="cannot reach"):
            async with transport.receiving(bytes(16), peer.address):
                pass


async def test_all_transfers_share_one_group_and_a_stalled_one_holds_up_none(start):
    sender, receiver, stalled = start(), start(), bytes(16)
    async with sender.sending(stalled, receiver.address), receiver.receiving(stalled, sender.address) as receive:
        waiting = asyncio.create_task(receive(HostBatch([memoryview(bytearray(5))])))
        blocks = [bytes([index]) * 70_000 for index in range(40)]  # of one size, so only the order tells them apart
        assert await asyncio.gather(*(cross(sender, receiver, block) for block in blocks)) == blocks
        assert len(sender.links) == len(receiver.links) == 1 and not waiting.done()
        waiting.cancel()


async def test_a_failed_operation_ends_the_group_at_both_ends(start):
    class FailsOnce(Gloo):
        def wait(self, *arguments):
            self.wait = super().wait
            raise RuntimeError("link down")

    sender, receiver = start(FailsOnce(HOST)), start()
    with pytest.raises(TransferError):
        await cross(sender, receiver, bytes(32 << 20))
    await until(lambda: not sender.links and not receiver.links)
    assert await cross(sender, receiver) == b"block"


@pytest.mark.parametrize(("other", "message"), [("GPU-1", "two distinct GPUs.*GPU-1"), ("", "the other is not")])
async def test_a_pair_that_nccl_cannot_join_is_refused(start, other, message):
    backends = Gloo(HOST), Gloo(HOST)
    backends[0].gpu_id, backends[1].gpu_id = "GPU-1", other
    with pytest.raises(TransferError, match=message):
        await cross(*map(start, backends))


@pytest.mark.parametrize("greeting", [b"\x01" + bytes(24), b"GET / HTTP/1.1\r\nHost: example\r\n\r\n"])
async def test_a_caller_without_the_token_gets_no_group(start, greeting):
    sender = start()
    reader, writer = await asyncio.open_connection(*sender.address.decode().split()[:2])
    writer.write(greeting)
    assert await reader.read() == b""
    writer.close()
    assert await cross(sender, start()) == b"block"
