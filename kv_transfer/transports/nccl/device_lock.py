"""Allows one NCCL operation at a time on a device, so that no two can deadlock.

NCCL's kernels spin until their peers' kernels have started. So two communicators on one device are
safe only if every device launches their operations in the same order. NCCL_LAUNCH_ORDER_IMPLICIT
keeps the order of the host's calls, but does not choose that order.

So each device has a lock. A step with collectives holds it until the step is complete, and so does
each operation of a transfer. An operation is launched only once it has the locks of both its
devices, and it takes them in the order of their workers. A transfer that holds a lock then waits
only for a later worker, and a step that holds one waits only for the other ranks of its own worker.
No cycle of waits can form.
"""

import contextlib
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator

_LINGER_S = 0.002  # in which a transfer's next operation is expected
_MIN_YIELD_S = 0.005
_POLL_S = 0.05


def random_lock_order(*, early: bool = False) -> int:
    """A worker's position in the lock order. The earlier end of a link holds its lock longer."""
    return secrets.randbits(63) + (0 if early else 1 << 63)


class DeviceLock:
    """One device's lock, for any thread.

    A hand-off is many operations, and a busy worker's next step is always ready. So a step lets
    operations go first, for at most as long as the last step took.
    """

    def __init__(self, order: int | None = None, *, with_steps: bool = False) -> None:
        """All the ranks of a worker must be given the same `order`. The default is a random one."""
        self.order = random_lock_order() if order is None else order
        # The steps of a worker with one rank have no collectives, and do not take the lock.
        self.with_steps = with_steps
        self._changed = threading.Condition()
        self._held = False
        self._operations: deque[object] = deque()  # that wait, oldest first
        self._operation_ended_s = 0.0
        self._step_is_due = False
        self._last_step_s = 0.0

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Hold the lock for a model step."""
        if not self.with_steps:
            yield
            return
        with self._changed:
            self._yield_to_operations()
            self._step_is_due = True
            self._changed.wait_for(lambda: not self._held)
            self._step_is_due = False
            self._held = True
        start_s = time.monotonic()
        try:
            yield
        finally:
            self._last_step_s = time.monotonic() - start_s
            self._release()

    @contextlib.contextmanager
    def operation(self, given_up: threading.Event) -> Iterator[None]:
        """Hold the lock for a send or receive. Raises `RuntimeError` if `given_up` is set first."""
        waiter = object()
        with self._changed:
            self._operations.append(waiter)
            try:
                while self._held or self._step_is_due or self._operations[0] is not waiter:
                    if given_up.is_set():
                        raise RuntimeError("the link was closed")
                    self._changed.wait(_POLL_S)
                self._held = True
            finally:
                self._operations.remove(waiter)
                self._changed.notify_all()
        try:
            yield
        finally:
            self._operation_ended_s = time.monotonic()
            self._release()

    def _yield_to_operations(self) -> None:
        due_s = time.monotonic() + max(_MIN_YIELD_S, self._last_step_s)
        while True:
            busy = self._held or self._operations
            until_s = due_s if busy else min(due_s, self._operation_ended_s + _LINGER_S)
            left_s = until_s - time.monotonic()
            if left_s <= 0:
                return
            self._changed.wait(left_s)

    def _release(self) -> None:
        with self._changed:
            self._held = False
            self._changed.notify_all()
