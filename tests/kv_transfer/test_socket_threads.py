import asyncio
import contextlib
import itertools
import random
import socket
import threading

import pytest
import uvloop

from kv_transfer.transports import socket_threads
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.socket_threads import SocketThreads
from tests.support.waiting import DEADLINE_S, running, until

LARGE = 16 << 20  # more than the sockets can buffer


class WatchedSocket(socket.socket):
    """Notes the thread of each vectored call. A receive first waits for `gate`, if there is one."""

    gate = None

    def sendmsg(self, *arguments):
        self.callers.append(threading.current_thread())
        return super().sendmsg(*arguments)

    def recvmsg_into(self, *arguments):
        self.callers.append(threading.current_thread())
        if self.gate:
            self.gate.wait(DEADLINE_S)
        return super().recvmsg_into(*arguments)


@pytest.fixture
def connect():
    """Gives both ends of a new connection, non-blocking as the event loop leaves them."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def connect():
            ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
            ends = [stack.enter_context(WatchedSocket(fileno=end.detach())) for end in ends]
            for end in ends:
                end.callers = []
                end.setblocking(False)
            return ends

        yield connect


@pytest.fixture
def one_thread(monkeypatch):
    """With short turns, so that most moves need several."""
    monkeypatch.setattr(socket_threads, "MAX_THREADS", 1)
    monkeypatch.setattr(socket_threads, "TURN_S", 0.002)
    with contextlib.closing(SocketThreads()) as threads:
        yield threads


def cut(data, rng):
    """More buffers than one call takes, of uneven sizes."""
    bounds = [0, *sorted(rng.choices(range(len(data)), k=2500)), len(data)]
    return [memoryview(data)[start:end] for start, end in itertools.pairwise(bounds)]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_bytes_arrive_in_order_however_the_buffers_and_the_turns_cut_them(connect, one_thread, run):
    rng = random.Random(0)
    sent, received = rng.randbytes(LARGE), bytearray(LARGE)
    sender, receiver = connect()

    async def move():
        await asyncio.gather(one_thread.send(sender, cut(sent, rng)), one_thread.receive(receiver, cut(received, rng)))

    run(asyncio.wait_for(move(), DEADLINE_S))
    assert received == sent
    assert threading.current_thread() not in sender.callers + receiver.callers


async def test_many_buffers_take_one_call_at_each_end(connect, monkeypatch):
    monkeypatch.setattr(socket_threads, "TURN_S", DEADLINE_S)
    sender, receiver = connect()
    with contextlib.closing(SocketThreads()) as threads:
        await asyncio.gather(
            threads.send(sender, [memoryview(bytes(LARGE // 64))] * 64),
            threads.receive(receiver, [memoryview(bytearray(LARGE // 64))] * 64),
        )
    assert len(sender.callers) == len(receiver.callers) == 1


async def test_frozen_peers_hold_no_thread(connect, one_thread):
    silent = [connect()[0] for _ in range(3)]
    full = [connect()[0] for _ in range(3)]
    async with contextlib.AsyncExitStack() as stack:
        for connection in silent:
            await stack.enter_async_context(running(one_thread.receive(connection, [memoryview(bytearray(9))])))
        for connection in full:
            await stack.enter_async_context(running(one_thread.send(connection, [memoryview(bytes(LARGE))])))
        await until(lambda: all(connection.callers for connection in silent + full))

        sender, receiver = connect()
        for _ in range(3):
            await one_thread.send(sender, [memoryview(b"block")])
            await one_thread.receive(receiver, [memoryview(buffer := bytearray(5))])
            assert buffer == b"block"
        assert [len(connection.callers) for connection in silent] == [1, 1, 1]


async def test_a_peer_that_trickles_takes_turns_with_the_others(connect, one_thread):
    trickler, slow = connect()
    trickler.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def trickle():
        while True:
            await asyncio.get_running_loop().sock_sendall(trickler, b"x")
            await asyncio.sleep(0)

    sender, receiver = connect()
    sender.send(b"block")
    async with running(trickle()), running(one_thread.receive(slow, [memoryview(unfilled := bytearray(LARGE))])):
        await until(lambda: len(slow.callers) > 1)
        await one_thread.receive(receiver, [memoryview(buffer := bytearray(5))])
        assert buffer == b"block" and unfilled[0] and not unfilled[-1]


async def test_a_cancelled_receive_ends_only_once_its_thread_has(connect, one_thread):
    sender, receiver = connect()
    receiver.gate = threading.Event()
    receiving = asyncio.create_task(one_thread.receive(receiver, [memoryview(buffer := bytearray(9))]))
    await until(lambda: receiver.callers)
    for _ in range(10):
        receiving.cancel()
        await asyncio.sleep(0)
    ended_early = receiving.done()
    receiver.gate.set()
    with pytest.raises(asyncio.CancelledError):
        await receiving
    assert not ended_early

    sender.send(b"late")
    await one_thread.receive(receiver, [memoryview(late := bytearray(4))])
    assert late == b"late" and not any(buffer)


async def test_a_peer_that_has_gone_is_an_error(connect, one_thread):
    ours, theirs = connect()
    theirs.send(b"half")
    theirs.close()
    with pytest.raises(TransferError, match="closed the connection early"):
        await one_thread.receive(ours, [memoryview(bytearray(8))])
    with pytest.raises(TransferError, match="tcp: "):
        await one_thread.send(ours, [memoryview(bytes(LARGE))])


async def test_closing_ends_the_threads_though_a_peer_is_frozen(connect, one_thread):
    sender, receiver = connect()
    receiving = asyncio.create_task(one_thread.receive(receiver, [memoryview(bytearray(9))]))
    await until(lambda: receiver.callers)
    one_thread.close()
    await until(lambda: not receiver.callers[0].is_alive())
    sender.send(b"late")
    with pytest.raises(TransferError, match="transport is closed"):
        await receiving
