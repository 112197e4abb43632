"""Which adapter lies in each of a worker's slots, and how many requests use it."""

from collections import Counter
from collections.abc import Collection

from serving_core.errors import AdapterMissing

BASE_SLOT = 0  # stands for the base model. The adapters' slots count from 1.


class AdapterSlots:
    """An adapter stays in its slot until another needs the slot, and no request uses it.

    So a stream that began before its adapter was unloaded can still pause, or move to this worker.
    """

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self._slots: dict[bytes, int] = {}  # by digest, least recently used first
        self._users = Counter[int]()  # open requests, by slot

    @property
    def digests(self) -> list[bytes]:
        return list(self._slots)

    def acquire(self, digest: bytes) -> int:
        """The slot for a request, until `release`. An empty digest asks for the base model."""
        if not digest:
            return BASE_SLOT
        slot = self._slots.pop(digest, None)
        if slot is None:
            raise AdapterMissing(f"it does not hold the adapter {digest.hex()[:12]}")
        self._slots[digest] = slot
        self._users[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        if slot != BASE_SLOT:
            self._users[slot] -= 1

    def has_room(self, kept: Collection[bytes]) -> bool:
        """Whether `vacate` would find a slot."""
        return len(self._slots) < self.count or self._victim(kept) is not None

    def vacate(self, kept: Collection[bytes]) -> int:
        """An empty slot, for `fill`. It may drop an adapter that is neither in use nor among the `kept`."""
        empty = set(range(1, self.count + 1)) - set(self._slots.values())
        if empty:
            return min(empty)
        victim = self._victim(kept)
        assert victim is not None, "see has_room"
        return self._slots.pop(victim)

    def fill(self, slot: int, digest: bytes) -> None:
        """The adapter's weights are now in the slot, on every rank."""
        assert digest not in self._slots and slot not in self._slots.values()
        self._slots[digest] = slot

    def _victim(self, kept: Collection[bytes]) -> bytes | None:
        unused = (digest for digest, slot in self._slots.items() if not self._users[slot])
        return next((digest for digest in unused if digest not in kept), None)
