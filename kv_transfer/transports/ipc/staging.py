"""Allocates a sender's staging memory to the parts that are in flight."""

import asyncio
import math
from dataclasses import dataclass

from kv_transfer.transports.base import TransferError

# Every slot starts at a multiple of this. The bytes before the first slot hold the memory's label.
ALIGNMENT = 512


@dataclass(eq=False)
class Slot:
    """The bytes of the staging that one part is gathered into."""

    start: int
    end: int
    held: bool = True
    overwritten: bool = False  # another part has had some of these bytes since they were given back


class Slots:
    """A first-fit allocator.

    A slot that is given back may be reused for another part. Until it is forgotten, its
    `overwritten` tells whether that has happened.
    """

    def __init__(self, staging_bytes: int) -> None:
        self._staging_bytes = staging_bytes
        self._slots: set[Slot] = set()
        # First come, first served, or small parts could starve a large one.
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def take(self, size_bytes: int) -> Slot:
        if size_bytes > self._staging_bytes:
            raise TransferError(
                f"ipc: a block of {size_bytes:,} bytes does not fit the staging of {self._staging_bytes:,}. "
                "Lower --block-size, or use --transport tcp."
            )
        async with self._queue:
            while (start := self._first_gap(size_bytes)) is None:
                self._freed.clear()
                await self._freed.wait()
            slot = Slot(start, start + size_bytes)
            for other in self._slots:
                if other.start < slot.end and slot.start < other.end:
                    other.overwritten = True
            self._slots.add(slot)
            return slot

    def give_back(self, slot: Slot) -> None:
        slot.held = False
        self._freed.set()

    def forget(self, slot: Slot) -> None:
        self.give_back(slot)
        self._slots.discard(slot)

    def _first_gap(self, size_bytes: int) -> int | None:
        start = ALIGNMENT
        held = [slot for slot in self._slots if slot.held]
        for slot in sorted(held, key=lambda slot: slot.start):
            if start + size_bytes <= slot.start:
                return start
            start = math.ceil(slot.end / ALIGNMENT) * ALIGNMENT
        return start if start + size_bytes <= ALIGNMENT + self._staging_bytes else None
