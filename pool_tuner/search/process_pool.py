"""Spreads simulations over several processes."""

import contextlib
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

ParallelMap = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # like `map`: in order, and lazy


@contextlib.contextmanager
def process_pool(count: int) -> Iterator[ParallelMap]:
    """A `map` over `count` processes. With a count of one, it runs in this process."""
    if count == 1:
        yield map
        return
    # Ctrl-C is for this process to handle. The others inherit that it is ignored, so they ignore it from their start.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        pool = multiprocessing.get_context("spawn").Pool(count)
    finally:
        signal.signal(signal.SIGINT, handler)
    with pool:
        yield pool.imap
