"""What an engine knows of its own pace: how long steps and transfers take, and whether a step has hung."""

import time
from collections import deque

from model_engine.runners.cpu import Runner
from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepFit, mix_of
from serving_core.kv.block_hash import BlockHasher, blocks_for
from serving_core.request import Request, SamplingParams
from serving_core.scheduling.outputs import Chunk, SchedulerConfig

TICK_S = 0.25
_STALL_S, _STALL_FACTOR = 6.0, 8.0  # a step has hung once it has taken both this long, and this many times too long
_TRIAL_CONTEXT = 1024
_LOGGED_STEPS = 20_000


class StepStats:
    def __init__(self) -> None:
        self.fit = StepFit()
        self.steps = self.largest_batch = 0
        self.done, self.busy_s = StepWork(), 0.0
        self._log: deque[tuple[float, float, StepWork]] = deque(maxlen=0)
        self.stalled_s = 0.0  # for how long the step under way has counted as hung
        self.watches = True  # for hung steps. That takes some idea of how long a step should be.
        self._under_way: StepWork | None = None
        self._since_s, self._ticks = 0.0, 0

    def calibrate(self, runner: Runner, limits: SchedulerConfig, max_model_len: int, tokens: int) -> None:
        """Time one step of each kind, before any request. Block 0 is overwritten."""
        tokens = min(tokens, limits.batch_tokens, max_model_len)
        context = min(_TRIAL_CONTEXT, max_model_len - tokens)
        request = Request("", [], SamplingParams(1), BlockHasher(b"", "", limits.block_size))
        table = [0] * blocks_for(context + tokens, limits.block_size)
        for trial, (start, count) in enumerate([(0, 1), (0, 1), (context, 1), (0, tokens), (context, tokens)]):
            chunks, start_s = [Chunk(request, start, [0] * count, table, request.sampling)], time.monotonic()
            runner.launch(chunks)()
            if trial:  # the first pays for what loads on first use
                self.fit.observe(mix_of(chunks), time.monotonic() - start_s)

    def began(self, chunks: list[Chunk]) -> None:
        """The device turns to this step: it has just been launched, or the one before it has just ended."""
        self._under_way, self._since_s, self._ticks = mix_of(chunks), time.monotonic(), 0

    def ended(self, chunks: list[Chunk]) -> None:
        work, self._under_way = self._under_way, None
        assert work
        if self._ticks * TICK_S > (seconds := time.monotonic() - self._since_s) - _STALL_S:  # else it was frozen
            self.fit.observe(work, seconds)
        self.steps, self.done = self.steps + 1, self.done.plus(work)
        self.busy_s += seconds
        self._log.append((self._since_s, seconds, work))
        self.largest_batch = max(self.largest_batch, len(chunks))

    def take_steps(self) -> list[tuple[float, float, StepWork]]:
        """The start, time and work of each step since the last call. None is kept before the first."""
        log, self._log = self._log, deque(maxlen=_LOGGED_STEPS)
        return list(log)

    def tick(self) -> None:
        """Call it every `TICK_S`. Ticks, unlike the clock, stand still while the whole process is frozen."""
        self._ticks += 1
        work, taken_s = self._under_way, self._ticks * TICK_S
        if work is None or taken_s <= _STALL_S or not self.watches:
            self.stalled_s = 0.0
        else:
            self.stalled_s = max(0.0, taken_s - max(_STALL_S, _STALL_FACTOR * self.fit.model().of(work)))
