"""One end of a two-rank process group. A thread forms it, and runs its operations in order."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import distributed

from kv_transfer.transports.base import Staging
from kv_transfer.transports.nccl.backends import Backend
from kv_transfer.transports.nccl.device_lock import DeviceLock

SENDER = 0
RECEIVER = 1

# The share of a link's deadline for which a frozen peer can keep this device locked. It must be
# less than the time after which a step counts as hung.
_HOLD_SHARE = 0.3
_POLL_S = 0.05


@dataclass(frozen=True)
class _Operation:
    buffer: Staging | int  # an int: that many bytes of scratch memory
    done: Callable[[], None]


class Peer(Protocol):
    """What the thread needs of its control link. The methods are called on the event loop."""

    deadline_s: float
    last_heard_s: float  # when the peer last sent any message

    def announce_locked(self) -> None: ...

    def fail(self, reason: str) -> None: ...


class GroupThread:
    """Forms a process group, and runs its sends or receives strictly in the order of `enqueue`.

    Each operation's `done` is called on the event loop. After a failure nothing more is run.
    """

    def __init__(
        self,
        backend: Backend,
        rank: int,
        open_store: Callable[[], distributed.Store],
        peer: Peer,
        device_lock: DeviceLock,
        *,
        earlier: bool,
    ) -> None:
        """The `earlier` of the two ranks takes its device's lock first."""
        self._backend = backend
        self._rank = rank
        self._peer = peer
        self._device_lock = device_lock
        self._earlier = earlier
        self._hold_s = _HOLD_SHARE * peer.deadline_s
        self._loop = asyncio.get_running_loop()
        self._operations = queue.SimpleQueue[_Operation | None]()
        self._peer_locked = threading.Semaphore(0)
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[open_store], name="process group", daemon=True)
        # NCCL connects at the first operation, so start with one that carries no part.
        self.enqueue(1, lambda: None)
        self._thread.start()

    def note_peer_locked(self) -> None:
        """The peer has its device's lock for the next operation."""
        self._peer_locked.release()

    def enqueue(self, buffer: Staging | int, done: Callable[[], None]) -> None:
        self._operations.put(_Operation(buffer, done))

    async def abort(self) -> None:
        """Returns once the group is gone, which with a frozen peer can take until the deadline."""
        self._given_up.set()
        self._operations.put(None)
        while self._thread.is_alive():
            await asyncio.sleep(0.01)

    def _run(self, open_store: Callable[[], distributed.Store]) -> None:
        backend = self._backend
        group = None
        try:
            group = backend.form(open_store(), self._rank, self._peer.deadline_s)
            start = group.send if self._rank == SENDER else group.recv
            deadline_s = self._peer.deadline_s  # for the first operation, which also connects
            while True:
                operation = self._operations.get()
                if operation is None or self._given_up.is_set():
                    break
                if isinstance(operation.buffer, int):
                    tensor = torch.empty(operation.buffer, dtype=torch.uint8, device=backend.device)
                else:
                    tensor = torch.as_tensor(operation.buffer)
                # A failure releases the lock before the abort. That is safe, because a kernel that
                # is being aborted waits for no peer.
                with self._both_locks():
                    backend.wait(start([tensor], 1 - self._rank, 0), deadline_s, self._given_up)
                deadline_s = self._hold_s
                self._call_on_loop(operation.done)
                del operation, tensor  # or an idle group would keep its last staging
        except Exception as error:
            # torch raises RuntimeError, ValueError and OSError here. Each ends only this group.
            reason = str(error).partition("\n")[0]
            self._call_on_loop(lambda: self._peer.fail(reason))
        finally:
            # Abort while this frame still holds the buffer that the group may be writing to.
            if group is not None:
                with contextlib.suppress(RuntimeError):
                    group.abort()

    @contextlib.contextmanager
    def _both_locks(self) -> Iterator[None]:
        if not self._earlier:
            self._wait_for_peer(holding=False)
        with self._device_lock.operation(self._given_up):
            self._call_on_loop(self._peer.announce_locked)
            if self._earlier:
                self._wait_for_peer(holding=True)
            yield

    def _wait_for_peer(self, *, holding: bool) -> None:
        start_s = time.monotonic()
        while not self._peer_locked.acquire(timeout=_POLL_S):
            now_s = time.monotonic()
            if self._given_up.is_set():
                raise RuntimeError("the link was closed")
            if holding and now_s - self._peer.last_heard_s > self._hold_s:
                raise RuntimeError(f"the peer was silent for {self._hold_s:g} s")
            if holding and now_s - start_s > self._peer.deadline_s:
                raise RuntimeError(f"the peer's device was busy for {self._peer.deadline_s:g} s")

    def _call_on_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)
