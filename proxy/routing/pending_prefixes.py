"""Prefixes that this proxy has sent to be computed, and that the index does not show yet."""

from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from serving_core.kv.block_hash import BlockKey

Promiser = TypeVar("Promiser")

_KEPT_S = 2.0  # after it is computed. The worker's report comes well within that.


class PendingPrefixes(Generic[Promiser]):
    def __init__(self) -> None:
        self._by_key: dict[BlockKey, Promiser] = {}
        self._by_promiser: dict[Promiser, Sequence[BlockKey]] = {}
        self._kept: deque[tuple[float, Promiser]] = deque()

    def make(self, promiser: Promiser, keys: Sequence[BlockKey]) -> None:
        self._by_promiser[promiser] = keys
        self._by_key.update(dict.fromkeys(keys, promiser))

    def keep(self, promiser: Promiser, now: float) -> None:
        self._kept.append((now + _KEPT_S, promiser))

    def drop(self, promiser: Promiser) -> None:
        for key in self._by_promiser.pop(promiser, ()):
            if self._by_key.get(key) is promiser:
                del self._by_key[key]

    def longest(self, keys: Sequence[BlockKey], start: int, now: float) -> tuple[int, Promiser | None]:
        """How far past `start` the keys are promised, and by whom. Whoever computes a block has all before it."""
        while self._kept and self._kept[0][0] <= now:
            self.drop(self._kept.popleft()[1])
        depth, promiser = start, None
        while depth < len(keys) and (found := self._by_key.get(keys[depth])) is not None:
            depth, promiser = depth + 1, found
        return depth, promiser
