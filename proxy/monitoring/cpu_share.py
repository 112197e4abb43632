"""Measures how busy an event loop is."""

import time

# An event loop that is busy for this share of the time is falling behind. It is well short of 1, as even a loop that
# cannot keep up waits for the GIL, and fires some timers on time.
SATURATED_SHARE = 0.8


class CpuShare:
    """The share of one core that the calling thread uses."""

    def __init__(self) -> None:
        self._cpu_s = time.thread_time()
        self._at = time.monotonic()

    def take(self) -> float:
        """Since the last call."""
        cpu_s = time.thread_time()
        now = time.monotonic()
        share = (cpu_s - self._cpu_s) / max(now - self._at, 1e-9)
        self._cpu_s = cpu_s
        self._at = now
        return min(share, 1.0)
