"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any


class Clock:
    """A queue of actions by their time. Those that are due together run in the order in which they were set."""

    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence = itertools.count()

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._due, (max(when, self.now), next(self._sequence), action, arguments))

    def after(self, seconds: float, action: Callable[..., None], *arguments: Any) -> None:
        self.at(self.now + seconds, action, *arguments)

    def advance(self) -> None:
        """Move on to the next action, and run it."""
        self.now, _, action, arguments = heapq.heappop(self._due)
        action(*arguments)
