"""One end of a two-rank group. A thread forms it and runs its operations strictly in the order they were queued."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import distributed

from kv_transfer.groups.backends import Backend
from kv_transfer.transport import Staging

SENDER, RECEIVER = 0, 1


@dataclass(frozen=True)
class _Operation:
    buffer: Staging | int  # a size alone: that many bytes, which nobody wants
    done: Callable[[], None]


class Rank:
    """`failed` and each operation's `done` are called on the event loop. After a failure nothing more is run."""

    def __init__(
        self,
        backend: Backend,
        rank: int,
        open_store: Callable[[], distributed.Store],
        deadline_s: float,
        failed: Callable[[str], None],
    ) -> None:
        self._backend, self._rank, self._deadline_s, self._failed = backend, rank, deadline_s, failed
        self._loop = asyncio.get_running_loop()
        self._operations = queue.SimpleQueue[_Operation | None]()
        self._given_up = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[open_store], name="process group", daemon=True)
        self.move(1, lambda: None)  # NCCL connects at the first operation, so that one is not a piece
        self._thread.start()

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
            group = backend.form(open_store(), self._rank, self._deadline_s)
            start = group.send if self._rank == SENDER else group.recv
            while (operation := self._operations.get()) and not self._given_up.is_set():
                if isinstance(operation.buffer, int):
                    tensor = torch.empty(operation.buffer, dtype=torch.uint8, device=backend.device)
                else:
                    tensor = torch.as_tensor(operation.buffer)
                backend.wait(start([tensor], 1 - self._rank, 0), self._deadline_s, self._given_up)
                self._tell(operation.done)
                del operation, tensor  # or an idle group would keep its last staging
        except Exception as error:  # torch raises RuntimeError, ValueError and OSError here; any ends only this group
            reason = str(error).partition("\n")[0]
            self._tell(lambda: self._failed(reason))
        finally:
            if group is not None:  # while this frame still holds the buffer that the group may be writing to
                with contextlib.suppress(RuntimeError):
                    group.abort()

    def _tell(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)
