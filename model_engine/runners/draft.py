"""Runs a draft model's steps, and learns how long they take."""

import time
from collections.abc import Sequence

from model_engine.runners.base import Runner
from model_engine.step_stats import StepStats
from serving_core.cost_model.step_time import StepTime
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.step import Step
from serving_core.scheduling.work import step_work_of

_FIT_INTERVAL_S = 0.5  # fitting is too slow to do for every step


class TimedRunner:
    """A `DraftRunner` over the runner of either device. Each step ends before the next begins."""

    def __init__(self, runner: Runner, scheduler_config: SchedulerConfig, max_model_len: int) -> None:
        self.max_tokens = scheduler_config.batch_tokens
        self._runner = runner
        self._scheduler_config = scheduler_config
        self._max_model_len = max_model_len
        self._stats = StepStats()
        self._fitted_at = 0.0

    def calibrate(self, tokens: int) -> None:
        """Time a few steps of up to so many tokens, before any request."""
        self._stats.calibrate(self._runner, self._scheduler_config, self._max_model_len, tokens)
        self._stats.fit.model()

    def run(self, step: Step) -> Sequence[int]:
        start_s = time.monotonic()
        output = self._runner.launch(step)()
        end_s = time.monotonic()
        self._stats.fit.observe(step_work_of(step), end_s - start_s)
        if end_s - self._fitted_at > _FIT_INTERVAL_S:
            self._stats.fit.model()
            self._fitted_at = end_s
        return output.token_ids

    def step_time(self) -> StepTime:
        return self._stats.fit.last_model()
