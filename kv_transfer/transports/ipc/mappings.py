"""A receiver's mappings of its senders' staging.

Each is tried once, and is closed when its sender has gone.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from kv_transfer.transports.base import TransferError
from kv_transfer.transports.connections import dial, until_closed
from kv_transfer.transports.ipc.memory import Region, SharedMemory
from kv_transfer.transports.overlap import stall_deadline
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

_MAX_REFUSALS = 1024


class CannotMap(TransferError):
    """The receiver cannot map the sender's memory. No byte has crossed, so a fallback is safe."""


@dataclass(eq=False)
class _Mapping:
    tried: asyncio.Event = field(default_factory=asyncio.Event)
    region: Region | None = None
    failure: str = "ipc: the peer has gone"  # if it was tried and has no region
    users: int = 0
    user_left: asyncio.Event = field(default_factory=asyncio.Event)


class Mappings:
    """Maps each sender's staging, and watches for that sender to end.

    A mapping would keep a dead sender's memory alive, which that sender needs in order to restart.
    """

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        self._mappings: dict[bytes, _Mapping] = {}  # by label, like the next
        self._refusals: dict[bytes, str] = {}  # oldest first
        self.keepers: set[asyncio.Task[None]] = set()  # one for each mapping, until it is closed

    @contextlib.asynccontextmanager
    async def of(self, peer: pb.IpcAddress) -> AsyncIterator[Region]:
        """The peer's staging, which stays mapped within the block whatever becomes of the peer."""
        self._check_refusal(peer)
        mapping = self._mappings.get(peer.label) or self._start(peer)
        mapping.users += 1
        try:
            await mapping.tried.wait()
            self._check_refusal(peer)
            if mapping.region is None:
                raise TransferError(mapping.failure)
            yield mapping.region
        finally:
            mapping.users -= 1
            mapping.user_left.set()

    async def close(self) -> None:
        """Unmap everything. No transfer may be open."""
        for keeper in self.keepers:
            keeper.cancel()
        await asyncio.gather(*self.keepers, return_exceptions=True)

    def _check_refusal(self, peer: pb.IpcAddress) -> None:
        if peer.label in self._refusals:
            raise CannotMap(self._refusals[peer.label])

    def _start(self, peer: pb.IpcAddress) -> _Mapping:
        mapping = _Mapping()
        self._mappings[peer.label] = mapping
        keeper = asyncio.create_task(self._map_until_sender_ends(peer, mapping))
        self.keepers.add(keeper)
        keeper.add_done_callback(self.keepers.discard)
        return mapping

    async def _map_until_sender_ends(self, peer: pb.IpcAddress, mapping: _Mapping) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                async with stall_deadline():
                    connection = await stack.enter_async_context(dial(peer.listener, peer.watch_id))
                mapping.region = await asyncio.to_thread(self._open, peer)
                mapping.tried.set()
                await until_closed(connection)
        except TransferError as error:
            mapping.failure = str(error)
        except (OSError, ValueError, RuntimeError) as error:
            # ValueError is for a handle of another kind of memory, and RuntimeError is torch's.
            self._refuse(peer, f"the sender's memory cannot be opened ({error})")
        finally:
            del self._mappings[peer.label]
            mapping.tried.set()
            await _unmap(mapping)

    def _open(self, peer: pb.IpcAddress) -> Region:
        region = self._memory.open(peer.handle, peer.size_bytes)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(region.close)
            if self._memory.read(region.data[: len(peer.label)]) != peer.label:
                raise OSError("it reads as other bytes than were written")
            on_failure.pop_all()
        return region

    def _refuse(self, peer: pb.IpcAddress, reason: str) -> None:
        self._refusals[peer.label] = reason
        if len(self._refusals) > _MAX_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        log.warning(
            "No KV can come over ipc from %s: %s. That takes one user, one PID and IPC namespace, and GPUs with peer "
            "access.",
            peer.listener.decode().replace(" ", ":"),
            reason,
        )


async def _unmap(mapping: _Mapping) -> None:
    while mapping.users:
        mapping.user_left.clear()
        await mapping.user_left.wait()
    if mapping.region:
        await asyncio.to_thread(mapping.region.close)
