import random
from dataclasses import astuple

import pytest

from serving_core.cost_model.step_time import StepFit, StepTime
from serving_core.scheduling.outputs import Chunk
from serving_core.scheduling.step import Step
from serving_core.scheduling.work import step_work_of

TRUE = StepTime(0.015, 0.002, 1.5e-6, 3e-6)


def step(*spans):
    return Step([Chunk(None, start, [0] * count, [], None) for start, count in spans])


def test_noisy_steps_give_the_model_and_many_decodes_do_not_wash_it_out():
    fit, rng = StepFit(), random.Random(0)
    steps = [step((rng.randrange(4000), rng.randrange(2, 256))) for _ in range(100)]
    steps += [step(*[(rng.randrange(4000), 1)] * rng.randrange(1, 30)) for _ in range(5000)]
    for work in map(step_work_of, steps):
        fit.observe(work, TRUE.of(work) * rng.uniform(0.8, 1.2))
    assert astuple(fit.model()) == pytest.approx(astuple(TRUE), rel=0.15)


def test_no_rate_is_negative_and_one_kind_of_step_only_scales_the_guess():
    fit = StepFit()
    fit.observe(work := step_work_of(step((9, 1))), 0.11)
    assert fit.model().of(work) == pytest.approx(0.11) and fit.model().token_s > 0
    fit.observe(step_work_of(step((0, 200))), 0.01)
    assert min(astuple(fit.model())) == 0
