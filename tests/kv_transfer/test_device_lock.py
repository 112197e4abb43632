"""NCCL's order of launches, on Gloo, with a stand-in for each device."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kv_transfer.transports.base import TransferError
from kv_transfer.transports.nccl.backends import Gloo
from kv_transfer.transports.nccl.device_lock import DeviceLock
from kv_transfer.transports.nccl.transport import ProcessGroupTransport
from tests.support.transport_parts import cross
from tests.support.waiting import until

HOST = "127.0.0.1"


class Device(Gloo):
    """It runs one NCCL operation at a time, each until its peers have run theirs. One launched meanwhile waits."""

    def __init__(self):
        super().__init__(HOST)
        self._running = threading.Lock()
        self.queued_behind_another = 0

    @contextlib.contextmanager
    def running(self, deadline_s):
        if not self._running.acquire(blocking=False):
            self.queued_behind_another += 1
            if not self._running.acquire(timeout=deadline_s):
                raise RuntimeError("deadlock")
        try:
            yield
        finally:
            self._running.release()

    def form(self, *arguments):
        return _Group(super().form(*arguments))

    def wait(self, launch, deadline_s, given_up):
        with self.running(deadline_s):
            super().wait(launch(), deadline_s, given_up)


class _Group:
    """Its operations start only once the device gets to them."""

    def __init__(self, group):
        self._group = group
        self.abort = group.abort

    def send(self, *arguments):
        return lambda: self._group.send(*arguments)

    def recv(self, *arguments):
        return lambda: self._group.recv(*arguments)


class Worker:
    """Its ranks step without pause once told to. A step is one collective."""

    def __init__(self, order, ranks, deadline_s):
        self.devices = [Device() for _ in range(ranks)]
        self.locks = [DeviceLock(order, with_steps=ranks > 1) for _ in range(ranks)]
        self.ranks = []
        for device, lock in zip(self.devices, self.locks, strict=True):
            self.ranks.append(ProcessGroupTransport(HOST, HOST, device, lock, deadline_s=deadline_s))
        self.steps = 0
        self._collective = threading.Barrier(ranks, action=self._count_step)
        self._threads = ThreadPoolExecutor(ranks)
        self._stepping = []

    def keep_stepping(self):
        self._stepping = [self._threads.submit(self._step, rank) for rank in range(len(self.ranks))]

    async def stop(self):
        self._collective.abort()
        await asyncio.gather(*map(asyncio.wrap_future, self._stepping))
        self._threads.shutdown()
        for transport in self.ranks:
            await transport.close()

    def _count_step(self):
        self.steps += 1

    def _step(self, rank):
        with contextlib.suppress(threading.BrokenBarrierError):
            while True:
                with self.locks[rank].step(), self.devices[rank].running(10):
                    self._collective.wait()
                    threading.Event().wait(0.001)


@pytest.fixture
async def start():
    workers = []

    def start(ranks=1, deadline_s=10):
        workers.append(Worker(len(workers), ranks, deadline_s))
        return workers[-1]

    yield start
    for worker in workers:
        await worker.stop()
    assert not any(device.queued_behind_another for worker in workers for device in worker.devices)


async def cross_all(links):
    """Several transfers on each link, all at once."""
    links = list(links) * 8
    blocks = [bytes([index]) * 200_000 for index in range(len(links))]
    assert await asyncio.gather(*(cross(*link, block) for link, block in zip(links, blocks, strict=True))) == blocks


@pytest.mark.parametrize("count", [2, 3], ids=["opposite", "ring"])
async def test_transfers_around_a_circle_of_workers(start, count):
    ranks = [start().ranks[0] for _ in range(count)]
    await cross_all(itertools.pairwise([*ranks, ranks[0]]))


async def test_workers_of_two_ranks_step_while_they_transfer_both_ways(start):
    one, other = start(ranks=2), start(ranks=2)
    for worker in (one, other):
        worker.keep_stepping()
    await until(lambda: one.steps and other.steps)
    await cross_all([*itertools.product(one.ranks, other.ranks), *itertools.product(other.ranks, one.ranks)])
    steps = one.steps, other.steps
    await until(lambda: one.steps > steps[0] and other.steps > steps[1])


def test_a_lone_ranks_step_does_not_wait_for_a_transfer():
    lock, stepped = DeviceLock(), threading.Event()

    def step():
        with lock.step():
            stepped.set()

    with lock.operation(threading.Event()):
        threading.Thread(target=step).start()
        assert stepped.wait(60)


async def test_a_frozen_peer_gives_the_steps_back_before_its_link_is_given_up(start, monkeypatch):
    earlier, frozen = start(ranks=2, deadline_s=4), start(deadline_s=4)
    link = earlier.ranks[0], frozen.ranks[0]
    await cross(*link)
    earlier.keep_stepping()
    (its_end,) = frozen.ranks[0].links
    with frozen.locks[0].operation(threading.Event()):  # so it gets no further than asking for the part
        crossing = asyncio.ensure_future(cross(*link))
        await until(lambda: frozen.locks[0]._operations)
        monkeypatch.setattr(its_end, "send", lambda *message: None)
        (our_end,) = earlier.ranks[0].links
        with pytest.raises(TransferError):
            await crossing
    assert "silent for 1.2 s" in our_end.failure
    steps = earlier.steps
    await until(lambda: earlier.steps > steps)
