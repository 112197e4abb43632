"""One end of a two-rank group. A thread forms it and runs its operations strictly in the order they were queued."""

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

SENDER, RECEIVER = 0, 1

# The share of a link's deadline for which a frozen peer can keep this device's turn. It is less than a step may stall.
_HOLD_SHARE = 0.3
_POLL_S = 0.05


@dataclass(frozen=True)
class _Operation:
    buffer: Staging | int  # a size alone: that many bytes, which nobody wants
    done: Callable[[], None]


class Peer(Protocol):
    """What a rank needs of its link. The methods are called on the event loop."""

    deadline_s: float
    heard_s: float  # when the peer last said anything

    def say_holding(self) -> None: ...

    def fail(self, reason: str) -> None: ...


class GroupThread:
    """Each operation's `done` is called on the event loop. After a failure nothing more is run."""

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
        """The `earlier` of the two ranks takes its device's turn first."""
        self._backend = backend
        self._rank = rank
        self._peer = peer
        self._turns = device_lock
        self._earlier = earlier
        self._hold_s = _HOLD_SHARE * peer.deadline_s
        self._loop = asyncio.get_running_loop()
        self._operations = queue.SimpleQueue[_Operation | None]()
        self._peer_holds = threading.Semaphore(0)
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[open_store], name="process group", daemon=True)
        self.move(1, lambda: None)  # NCCL connects at the first operation, so that one is not a part
        self._thread.start()

    def note_peer_holding(self) -> None:
        """The peer has its device's turn for the next operation."""
        self._peer_holds.release()

    def move(self, buffer: Staging | int, done: Callable[[], None]) -> None:
        self._operations.put(_Operation(buffer, done))

    async def abort(self) -> None:
        """Returns once the group is gone, which with a frozen peer can take until the deadline."""
        self._given_up.set()
        self._operations.put(None)
        while self._thread.is_alive():
            await asyncio.sleep(0.01)

    def _run(self, open_store: Callable[[], distributed.Store]) -> None:
        backend, group = self._backend, None
        try:
            group = backend.form(open_store(), self._rank, self._peer.deadline_s)
            start = group.send if self._rank == SENDER else group.recv
            deadline_s = self._peer.deadline_s  # for the first operation, which also connects
            while (operation := self._operations.get()) and not self._given_up.is_set():
                if isinstance(operation.buffer, int):
                    tensor = torch.empty(operation.buffer, dtype=torch.uint8, device=backend.device)
                else:
                    tensor = torch.as_tensor(operation.buffer)
                # A failure gives the turn up before the abort: a kernel that is being aborted waits for no peer.
                with self._both_turns():
                    backend.wait(start([tensor], 1 - self._rank, 0), deadline_s, self._given_up)
                deadline_s = self._hold_s
                self._tell(operation.done)
                del operation, tensor  # or an idle group would keep its last staging
        except Exception as error:  # torch raises RuntimeError, ValueError and OSError here; any ends only this group
            reason = str(error).partition("\n")[0]
            self._tell(lambda: self._peer.fail(reason))
        finally:
            if group is not None:  # while this frame still holds the buffer that the group may be writing to
                with contextlib.suppress(RuntimeError):
                    group.abort()

    @contextlib.contextmanager
    def _both_turns(self) -> Iterator[None]:
        if not self._earlier:
            self._wait_for_peer(holding=False)
        with self._turns.operation(self._given_up):
            self._tell(self._peer.say_holding)
            if self._earlier:
                self._wait_for_peer(holding=True)
            yield

    def _wait_for_peer(self, *, holding: bool) -> None:
        start_s = time.monotonic()
        while not self._peer_holds.acquire(timeout=_POLL_S):
            now_s = time.monotonic()
            if self._given_up.is_set():
                raise RuntimeError("the link was closed")
            if holding and now_s - self._peer.heard_s > self._hold_s:
                raise RuntimeError(f"the peer was silent for {self._hold_s:g} s")
            if holding and now_s - start_s > self._peer.deadline_s:
                raise RuntimeError(f"the peer's device was busy for {self._peer.deadline_s:g} s")

    def _tell(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)
