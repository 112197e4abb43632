"""Brings a prompt's prefix into this worker's cache from a peer that holds it."""

import asyncio
import logging
import weakref
from collections.abc import Sequence
from typing import Protocol

from kv_transfer.fetch import Fetcher
from kv_transfer.transports.base import STALL_S, TransferError
from serving_core.kv.block_hash import BlockHash
from serving_core.kv.block_pool import BlockTable
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

_DEADLINE_S = 60.0


class Cache(Protocol):
    def reserve(self, block_table: BlockTable, keys: Sequence[BlockHash]) -> int | None:
        """Fill an empty lease with a block for each key. Returns how many lead that are stored; None: no room."""

    def publish(self, block_table: BlockTable, keys: Sequence[BlockHash], start: int, *, evict_first: bool) -> None:
        """The lease's blocks from `start` on now hold these keys. `lent` ones are not worth keeping after use."""

    def unpin(self, block_table: BlockTable) -> None: ...


class PrefixFetcher:
    def __init__(self, cache: Cache, fetcher: Fetcher) -> None:
        self._cache, self._fetcher = cache, fetcher
        self._turns = weakref.WeakValueDictionary[BlockHash, asyncio.Lock]()  # so that a burst fetches its prefix once

    async def fetch(self, peer: pb.Peer, keys: Sequence[BlockHash], *, evict_first: bool = False) -> int:
        """Returns how many blocks came. It never fails: what does not come is computed."""
        if not peer.id or not keys:
            return 0
        turn, block_table = self._turns.setdefault(keys[0], asyncio.Lock()), BlockTable()
        try:
            async with asyncio.timeout(STALL_S) as deadline, turn:
                deadline.reschedule(asyncio.get_running_loop().time() + _DEADLINE_S)
                hits = self._cache.reserve(block_table, keys)
                if hits is None or hits == len(keys):
                    return 0
                fetched = await self._fetcher.fetch(peer, keys[hits:], block_table.blocks[hits:], partial=True)
                self._cache.publish(block_table, keys[hits : hits + fetched.blocks], hits, evict_first=evict_first)
                return fetched.blocks
        except (TransferError, TimeoutError) as error:
            self._fetcher.fallbacks["prefix"] += 1
            log.warning("No prefix came from %s (%s). Computing it here.", peer.id, str(error) or "timed out")
            return 0
        finally:
            self._cache.unpin(block_table)
