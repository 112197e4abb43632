"""Tells a hung step from a slow one."""

from collections.abc import Callable

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime

TICK_S = 0.25
# A step has hung once it has taken both this long, and this many times its expected time.
_STALL_S = 6.0
_STALL_FACTOR = 8.0


class StepWatchdog:
    """Watches the step that is running.

    It counts ticks of the event loop and does not read the clock. Ticks stand still while the whole
    process is frozen, so a step that spans a SIGSTOP is not taken for a hung one.
    """

    def __init__(self, step_time: Callable[[], StepTime], *, enabled: bool = True) -> None:
        """Disable it where `step_time` has not been calibrated, so that no step's time is known."""
        self.stalled_s = 0.0  # for how long the running step has counted as hung
        self._step_time = step_time
        self._enabled = enabled
        self._work: StepWork | None = None  # of the running step
        self._ticks = 0

    def step_began(self, work: StepWork) -> None:
        self._ticks = 0
        self._work = work

    def step_ended(self) -> None:
        self._work = None

    def was_frozen(self, step_s: float) -> bool:
        """Whether the latest step, which took `step_s` by the clock, missed many of its ticks."""
        return step_s - self._ticks * TICK_S >= _STALL_S

    def tick(self) -> None:
        """Call this every `TICK_S`."""
        self._ticks += 1
        # The step thread writes the ticks and then the work. They are read in the other order, so
        # that a step that begins just now is not charged for the idle time before it.
        work = self._work
        elapsed_s = self._ticks * TICK_S
        if work is None or elapsed_s <= _STALL_S or not self._enabled:
            self.stalled_s = 0.0
            return
        allowed_s = max(_STALL_S, _STALL_FACTOR * self._step_time().of(work))
        self.stalled_s = max(0.0, elapsed_s - allowed_s)
