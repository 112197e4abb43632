"""A batch of several parts whose copies a test can watch and hold up, as a device's would take time."""

import asyncio
import contextlib
import secrets
from collections import defaultdict

from kv_transfer.host_buffers import HostBatch
from tests.support.waiting import DEADLINE_S


class HeldBatch:
    """Its parts are the given buffers. Each copy, a gather or a scatter, waits for `gates[part]` if there is one.

    Like a device's, a copy that has begun runs to its end even if it is cancelled.
    """

    def __init__(self, buffers, held=()):
        self.buffers = buffers
        self.gates = {part: asyncio.Event() for part in held}
        self.begun = defaultdict(asyncio.Event)
        self.copies = []  # the parts, in the order in which their copies ended
        self.copying = 0
        asyncio.get_running_loop().call_later(DEADLINE_S, self.release)  # or a test that fails would never end

    def split(self, max_bytes):
        return [_HeldPart(self, index) for index in range(len(self.buffers))]

    def release(self):
        for gate in self.gates.values():
            gate.set()

    @contextlib.asynccontextmanager
    async def copy(self, part):
        self.begun[part].set()
        self.copying += 1
        cancelled = False
        while part in self.gates and not self.gates[part].is_set():
            try:
                await self.gates[part].wait()
            except asyncio.CancelledError:
                cancelled = True
        yield
        self.copying -= 1
        self.copies.append(part)
        if cancelled:
            raise asyncio.CancelledError


class _HeldPart(HostBatch):
    def __init__(self, whole, index):
        super().__init__([memoryview(whole.buffers[index])])
        self.whole = whole
        self.index = index

    async def gather(self, staging):
        async with self.whole.copy(self.index):
            await super().gather(staging)

    async def scatter(self, staging):
        async with self.whole.copy(self.index):
            await super().scatter(staging)

    async def read(self):
        staging = self.empty_staging()[: self.size_bytes]
        await self.gather(staging)
        return [staging.data]

    @contextlib.asynccontextmanager
    async def writing(self):
        staging = self.empty_staging()[: self.size_bytes]
        yield [staging.data]
        await self.scatter(staging)


@contextlib.asynccontextmanager
async def opened(sender, receiver):
    """Both ends of a new transfer between two transports of this process."""
    transfer_id = secrets.token_bytes(16)
    async with (
        sender.sending(transfer_id, receiver.address) as send,
        receiver.receiving(transfer_id, sender.address) as receive,
    ):
        yield send, receive


async def cross(sender, receiver, data=b"block"):
    """What arrives of `data`."""
    buffer = bytearray(len(data))
    async with opened(sender, receiver) as (send, receive):
        await asyncio.gather(send(HostBatch([memoryview(data)])), receive(HostBatch([memoryview(buffer)])))
    return buffer
