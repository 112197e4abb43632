"""Whether a worker's queue has room for one more request."""

from collections.abc import Collection

from serving_core.errors import QueueFull
from serving_core.request import Request, State
from serving_core.scheduling.config import SchedulerConfig


def check_queue(open_requests: Collection[Request], config: SchedulerConfig) -> None:
    """Checked at the door alone, and counting those that wait on a peer, so that one accepted is never refused."""
    if len(open_requests) < config.max_waiting:
        return
    if sum(request.state in (State.NEW, State.WAITING) for request in open_requests) >= config.max_waiting:
        raise QueueFull(f"{config.max_waiting} requests are already waiting (--max-waiting). Try again shortly.")
