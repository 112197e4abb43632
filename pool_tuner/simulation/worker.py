"""A worker's step loop, with the profile in place of the runner."""

import contextlib
import functools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from typing import Protocol

from pool_tuner.profiling.profile import Profile, StepModel
from pool_tuner.simulation.clock import Clock
from pool_tuner.simulation.fast_forward import TOKEN, FastForwardScheduler, SteadyRun
from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepFit, StepTime
from serving_core.kv.block_pool import BlockPool
from serving_core.request import Request
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk, Event
from serving_core.scheduling.work import step_work_of


class Listener(Protocol):
    def __call__(self, event: Event, at_s: float, steps: int, step_s: float) -> None:
        """The event ends `steps` steps, whose mean time was `step_s`."""


@dataclass(frozen=True, slots=True)
class _Leap:
    start_s: float
    steady: SteadyRun
    first_s: float
    growth_s: float  # by which each step is longer than the one before

    def end_of(self, steps: int) -> float:
        return self.start_s + steps * (self.first_s + self.growth_s * (steps - 1) / 2)


@dataclass
class Contention:
    """The workers of a cluster, as they slow each other down."""

    size: int
    stepping: set[str] = field(default_factory=set)


class Worker:
    def __init__(
        self, name: str, role: str, scheduler_config: SchedulerConfig, profile: Profile, clock: Clock, crowd: Contention
    ) -> None:
        self.name, self.role, self.profile = name, role, profile
        self.step_time = _as_learned(profile.step, profile.sizes.batch_tokens)
        of_a_stage = StepTime(*(rate / scheduler_config.stages for rate in astuple(self.step_time)))
        self.scheduler = FastForwardScheduler(BlockPool(profile.sizes.blocks), scheduler_config, lambda: of_a_stage)
        self.listeners: dict[Request, Listener] = {}  # the open requests
        self.done, self.busy_s = StepWork(), defaultdict[str, float](float)  # by role
        self.link_free_at = 0.0
        self.leaps = self.leaps_prompts = True
        self._step, self._clock = profile.step, clock
        self._leap: _Leap | None = None
        self._crowd, self._crowding = crowd, profile.crowding
        self._under_way, self._stage_free_at = 0, [0.0] * scheduler_config.stages
        self._blocked = False  # the last plan admitted all that it could, and nothing has changed since
        self._turn = 0  # an event that was set in an earlier turn is void

    @contextlib.contextmanager
    def changing(self) -> Iterator[FastForwardScheduler]:
        """The one way to the scheduler from outside. Like an engine's, it may be changed in the middle of a step."""
        self.catch_up()
        yield self.scheduler
        self._blocked = False
        if self._under_way < len(self._stage_free_at):
            self._wake_at(self._clock.now)

    def catch_up(self) -> None:
        """End a leap with the steps that are over by now, and plan the one that is under way."""
        if leap := self._leap:
            steps = bisect_right(range(1, leap.steady.steps), self._clock.now, key=leap.end_of)
            self._land(steps)
            self._start_step(leap.end_of(steps))

    def _wake_at(self, when: float) -> None:
        self._turn += 1
        self._clock.at(when, self._wake, self._turn)

    def _wake(self, turn: int) -> None:
        if turn != self._turn:
            return
        if self._leap:
            self._land(self._leap.steady.steps)
        scheduler, now = self.scheduler, self._clock.now
        settled = self.leaps and (self._blocked or not scheduler.waiting)
        if settled and (steady := scheduler.steady(with_prompts=self.leaps_prompts)):
            growth_s = self._step.key_s * len(steady.streams) + self._step.pair_s * steady.chunk**2
            factor = self._join_crowd(steady.first)
            self._leap = _Leap(now, steady, factor * self._step.of(steady.first), factor * growth_s)
            self._under_way += 1
            self._wake_at(self._leap.end_of(steady.steps))
        else:
            self._start_step(now)

    def _land(self, steps: int) -> None:
        leap, self._leap = self._leap, None
        assert leap
        self._under_way -= 1
        if steps:
            running, end_s = len(self.scheduler.running), leap.end_of(steps)
            self.scheduler.leap(leap.steady, steps, end_s)
            self._count(leap.steady.work(steps), end_s - leap.start_s)
            self._blocked &= len(self.scheduler.running) == running
            self._tell(end_s, steps, (end_s - leap.start_s) / steps)

    def _start_step(self, start_s: float) -> None:
        """Or for a pipeline, as many as it has room for. A step waits at each stage for the one before it."""
        self._turn += 1
        stages = len(self._stage_free_at)
        while self._under_way < stages and (chunks := self.scheduler.schedule(start_s)):
            stage_s, at_s = self._step.of(mix := step_work_of(chunks)) * self._join_crowd(mix) / stages, start_s
            for stage, free_at in enumerate(self._stage_free_at):
                self._stage_free_at[stage] = at_s = max(at_s, free_at) + stage_s
            self._blocked = mix.tokens == len(chunks) or not chunks[-1].sampling
            self._under_way += 1
            self._clock.at(at_s, self._end_step, chunks, mix, stage_s)
        if not self._under_way:
            self._crowd.stepping.discard(self.name)
            if (deadline := self.scheduler.next_deadline) is not None:
                self._wake_at(deadline)
        self._tell(start_s, 0, 0.0)

    def _end_step(self, chunks: list[Chunk], mix: StepWork, seconds: float) -> None:
        running = len(self.scheduler.running)
        self._under_way -= 1
        self.scheduler.commit(chunks, [TOKEN] * int(mix.sampled_tokens), self._clock.now)
        self._blocked &= len(self.scheduler.running) == running
        self._count(mix, seconds)
        self._tell(self._clock.now, 1, seconds)
        self._wake(self._turn)

    def _join_crowd(self, mix: StepWork) -> float:
        """The factor by which the others slow a step down. For a leap, it stays as it is at the start."""
        self._crowd.stepping.add(self.name)
        return self._crowding.factor(mix, (len(self._crowd.stepping) - 1) / max(1, self._crowd.size - 1))

    def _count(self, mix: StepWork, seconds: float) -> None:
        self.done = self.done.plus(mix)
        self.busy_s[self.role] += seconds

    def _tell(self, at_s: float, steps: int, step_s: float) -> None:
        """A listener must not change a scheduler at once, but by way of the clock."""
        for event in self.scheduler.take_events():
            if listener := self.listeners.get(event.request):
                listener(event, at_s, steps, step_s)


@functools.lru_cache(maxsize=64)
def _as_learned(step: StepModel, budget: int) -> StepTime:
    """The simpler model that a worker would fit from its own steps, which is all that a router knows of it."""
    fit = StepFit()
    for tokens in (1 << power for power in range(budget.bit_length())):
        for context in (128, 1024):
            for mix in (
                StepWork(tokens, tokens * (context + tokens / 2), 0, 1),
                StepWork(tokens, 0, tokens * context, tokens),
            ):
                fit.observe(mix, step.of(mix))
    return fit.model()
