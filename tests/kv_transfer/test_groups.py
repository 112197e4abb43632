"""What the process-group transport must do beyond the contract of every transport."""

import asyncio
import os
import secrets
import signal
import subprocess
import sys
import threading

import pytest

from kv_transfer.choose import open_transport
from kv_transfer.groups.backends import Gloo
from kv_transfer.groups.transport import GroupTransport
from kv_transfer.host_pieces import HostPiece
from kv_transfer.transport import TransferError
from tests.support.transport_driver import receives_whole, sends_whole, started_peer
from tests.support.waiting import until

HOST = "127.0.0.1"


@pytest.fixture
async def start():
    opened = []

    def start(backend=None):
        opened.append(GroupTransport(HOST, HOST, backend or Gloo(HOST)))
        return opened[-1]

    yield start
    for transport in opened:
        await transport.close()
    assert not any(thread.name == "process group" for thread in threading.enumerate())


async def cross(sender, receiver, data=b"block"):
    transfer_id, buffer = secrets.token_bytes(16), bytearray(len(data))
    async with (
        sender.sending(transfer_id, receiver.address) as send,
        receiver.receiving(transfer_id, sender.address) as receive,
    ):
        await asyncio.gather(send(HostPiece([memoryview(data)])), receive(HostPiece([memoryview(buffer)])))
    return buffer


async def test_a_frozen_or_dead_peer_ends_its_groups_and_new_ones_form(start):
    transport = start()
    async with started_peer(transport) as peer:
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            assert await receives_whole(transport, peer, [9]) and await sends_whole(transport, peer, [9])
            assert len(transport.links) == 2
            async with transport.receiving(await peer.open("sending", [9], allowed=0), peer.address) as receive:
                peer.process.send_signal(fault)
                with pytest.raises(TransferError, match="silent" if fault == signal.SIGSTOP else "has gone"):
                    await receive(HostPiece([memoryview(bytearray(9))]))
            await until(lambda: not transport.links)
            if fault == signal.SIGSTOP:
                peer.process.send_signal(signal.SIGCONT)
                await peer.open("sending", [])  # an answer, so it has seen its sockets closed
        with pytest.raises(TransferError, match="cannot reach"):
            async with transport.receiving(bytes(16), peer.address):
                pass


async def test_all_transfers_share_one_group_and_a_stalled_one_holds_up_none(start):
    sender, receiver, stalled = start(), start(), bytes(16)
    async with sender.sending(stalled, receiver.address), receiver.receiving(stalled, sender.address) as receive:
        waiting = asyncio.create_task(receive(HostPiece([memoryview(bytearray(5))])))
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


def test_a_ucx_that_cannot_reach_gpu_memory_is_not_used():
    program = """
import asyncio
from kv_transfer.choose import open_transport
async def main():
    print((transport := open_transport("auto", "127.0.0.1", "127.0.0.1", on_gpu=True)).name)
    await transport.close()
asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", program], env=os.environ | {"UCX_TLS": "tcp"}, capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"tcp\n") and b"cannot reach GPU memory" in result.stderr


async def test_auto_is_tcp_on_a_cpu_and_where_ucx_cannot_start(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ucxx", None)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    for on_gpu in (False, True):
        transport = open_transport("auto", HOST, HOST, on_gpu=on_gpu)
        assert transport.name == "tcp" and ("UCX cannot be used" in caplog.text) == on_gpu
        await transport.close()
