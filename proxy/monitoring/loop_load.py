"""Measures the share of the time in which an event loop has work to do.

Its CPU time alone says too little. A loop that can do no more also waits, for the GIL and perhaps for a core. Timers
show that, as they fire late whenever the loop has work.
"""

import asyncio
import time
from collections.abc import Sequence
from statistics import fmean

from proxy.monitoring.cpu_share import CpuShare

_PROBE_S = 0.05
_LATE_S = 0.002  # timers are only good to a millisecond


async def measure_busy_share(period_s: float) -> float:
    """Watch the running loop for about that long."""
    cpu_share = CpuShare()
    ends_at = time.monotonic() + period_s
    delays_s: list[float] = []
    while not delays_s or time.monotonic() < ends_at:
        due_at = time.monotonic() + _PROBE_S
        await asyncio.sleep(_PROBE_S)
        delays_s.append(time.monotonic() - due_at)
    return busy_share(cpu_share.take(), delays_s)


def busy_share(cpu_share: float, timer_delays_s: Sequence[float]) -> float:
    """Waiting counts for no more than computing does, so an idle loop on a crowded machine is not busy."""
    late_share = fmean(delay_s > _LATE_S for delay_s in timer_delays_s)
    return max(cpu_share, min(late_share, 2 * cpu_share))
