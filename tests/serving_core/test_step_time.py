import random
from dataclasses import astuple

import pytest

from model_engine.step_stats import TICK_S, StepStats
from serving_core.cost_model.step_time import StepFit, StepTime, mix_of
from serving_core.scheduling.outputs import Chunk

TRUE = StepTime(0.015, 0.002, 1.5e-6, 3e-6)


def step(*spans):
    return [Chunk(None, start, [0] * count, [], None) for start, count in spans]


def test_noisy_steps_give_the_model_and_many_decodes_do_not_wash_it_out():
    fit, rng = StepFit(), random.Random(0)
    steps = [step((rng.randrange(4000), rng.randrange(2, 256))) for _ in range(100)]
    steps += [step(*[(rng.randrange(4000), 1)] * rng.randrange(1, 30)) for _ in range(5000)]
    for work in map(mix_of, steps):
        fit.observe(work, TRUE.of(work) * rng.uniform(0.8, 1.2))
    assert astuple(fit.model()) == pytest.approx(astuple(TRUE), rel=0.15)


def test_no_rate_is_negative_and_one_kind_of_step_only_scales_the_guess():
    fit = StepFit()
    fit.observe(work := mix_of(step((9, 1))), 0.11)
    assert fit.model().of(work) == pytest.approx(0.11) and fit.model().token_s > 0
    fit.observe(mix_of(step((0, 200))), 0.01)
    assert min(astuple(fit.model())) == 0


@pytest.mark.parametrize(("usual_s", "stalled_after_s"), [(0.02, 6), (5, 40)])
def test_a_hung_step_is_told_from_a_slow_one(usual_s, stalled_after_s):
    step_stats, chunks = StepStats(), step((0, 200))
    step_stats.fit.observe(mix_of(chunks), usual_s)
    step_stats.began(chunks)
    ticks = next(count for count in range(1, 999) if step_stats.tick() or step_stats.stalled_s)
    assert ticks * TICK_S == pytest.approx(stalled_after_s, abs=2 * TICK_S)
    step_stats.ended(chunks)
    step_stats.tick()
    assert not step_stats.stalled_s


def test_a_step_that_is_not_watched_never_counts_as_hung():
    step_stats = StepStats()
    step_stats.watches = False
    step_stats.began(step((0, 200)))
    assert not any(step_stats.tick() or step_stats.stalled_s for _ in range(999))
