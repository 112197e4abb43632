"""CUDA streams and events. On a CPU, work is done as it is issued, so every wait is over at once."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# An event is polled for this long before a thread waits for it. A copy ends about this soon, and
# the two hops between threads would take as long again.
_POLL_S = 0.0005


class Event:
    """A point in a stream, which the host can wait for."""

    def __init__(self, event: torch.cuda.Event | None) -> None:
        self._event = event

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    async def reached(self) -> None:
        """Wait without blocking the event loop. Even if cancelled, it ends only once the device is here."""
        if self._event is None:
            return
        end_s = time.monotonic() + _POLL_S
        try:
            while not self._event.query():
                if time.monotonic() < end_s:
                    await asyncio.sleep(0)
                else:
                    await asyncio.to_thread(self.wait)
        except asyncio.CancelledError:
            self.wait()
            raise


class Stream:
    """An ordered queue of work for a device. An `urgent` one's kernels go ahead of those of other streams."""

    def __init__(self, device: torch.device, *, urgent: bool = False) -> None:
        self.device = device
        priority = -1 if urgent else 0
        self.cuda = torch.cuda.Stream(device, priority=priority) if device.type == "cuda" else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Work issued in the block goes here. It is a setting of the thread, so the block must not await."""
        with torch.cuda.stream(self.cuda) if self.cuda is not None else contextlib.nullcontext():
            yield

    def record_event(self) -> Event:
        if self.cuda is None:
            return Event(None)
        event = torch.cuda.Event(blocking=True)  # a waiting thread sleeps, and leaves its core to the event loop
        event.record(self.cuda)
        return Event(event)

    def synchronize(self) -> None:
        """Wait for all the work queued so far."""
        self.record_event().wait()

    def host_buffer(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Pinned memory, which the device can copy to and from while the host goes on."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.cuda is not None)

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Queue a copy to the device. This stream must be current.

        torch keeps the pinned copy alive until the device has read it.
        """
        source = torch.from_numpy(values)
        host = self.host_buffer(*source.shape, dtype=source.dtype)
        host.numpy()[...] = values
        return host.to(self.device, non_blocking=True)
