"""From timed steps and requests to a profile's numbers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from pool_tuner.profiling.profile import Crowding, Overheads, Points, Sizes, StepModel
from pool_tuner.profiling.trials import Lone, TimedStep
from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import non_negative_fit

_BETWEEN_STEPS_S = 0.01  # a shorter pause after a step is the loop's own work, and counts as a part of that step
_OUTLIER = 2.0  # times its kind's median
_ENOUGH = 16  # steps of a kind; more give it no more weight


def fit_steps(runs: Sequence[Sequence[TimedStep]]) -> tuple[StepModel, float]:
    """The model with the least relative error whose curves bend only upwards, and that error."""
    kinds = defaultdict[tuple[int, ...], list[tuple[float, ...]]](list)
    for work, seconds in (timed for run in runs for timed in _with_pauses(run)):
        kinds[tuple(round(2 * np.log2(1 + amount)) for amount in work)].append((*work, seconds))
    means, weights = [], np.sqrt([min(len(steps), _ENOUGH) for steps in kinds.values()])
    for table in map(np.array, kinds.values()):
        table[:, -1] = np.minimum(table[:, -1], _OUTLIER * np.median(table[:, -1]))
        means.append(table.mean(axis=0))
    tokens, pairs, keys, draws, times_s = np.array(means).T
    token_bends, draw_bends = _bends(tokens.max()), _bends(draws.max())
    columns = [np.ones(len(means)), pairs, keys]
    columns += [np.maximum(tokens - bend, 0) for bend in token_bends]
    columns += [np.maximum(draws - bend, 0) for bend in draw_bends]
    rows = np.array(columns).T / times_s[:, None]
    rates = non_negative_fit(rows * weights[:, None], weights)
    (fixed_s, pair_s, key_s), token_rates, draw_rates = np.split(rates, [3, 3 + len(token_bends)])
    model = StepModel(
        by_tokens=_points(fixed_s, token_bends, list(token_rates)),
        by_draws=_points(0.0, draw_bends, list(draw_rates)),
        pair_s=pair_s,
        key_s=key_s,
    )
    return model, float(np.average(np.abs(rows @ rates - 1), weights=weights**2))


def fit_overheads(lone: Sequence[Lone], sizes: Sizes) -> Overheads:
    split, local = ([each for each in lone if each.outcome.split is wanted] for wanted in (True, False))
    split_s, token_s = _line([(each.outcome.input_len, each.outcome.ttft_s - each.prompt_s) for each in split])
    request_s = max(0.0, median(e.outcome.ttft_s - e.prompt_s - token_s * e.outcome.input_len for e in local))
    # What crosses after the first token is the prompt's last chunk.
    handoff_s, transfer_s = _line(
        [
            ((e.outcome.input_len - 1) % sizes.batch_tokens + 1, e.outcome.stages.handoff)
            for e in split
            if e.outcome.stages
        ]
    )
    return Overheads(
        request_s=request_s,
        prompt_token_s=token_s,
        split_s=max(0.0, split_s - request_s),
        handoff_s=handoff_s,
        transfer_s=transfer_s,
    )


def fit_crowding(apart: Sequence[TimedStep], together: Sequence[TimedStep], model: StepModel) -> Crowding:
    def share(prompts: bool) -> float:
        alone, crowded = (
            [step.seconds / model.of(step.work) for step in steps if bool(step.work.prefill_qk_pairs) is prompts]
            for steps in (apart, together)
        )
        return max(0.0, _typical(crowded) / _typical(alone) - 1) if alone and crowded else 0.0

    return Crowding(prompts=share(True), decodes=share(False))


def _typical(values: Sequence[float]) -> float:
    return float(np.minimum(values, _OUTLIER * median(values)).mean())


def _line(points: Sequence[tuple[int, float]]) -> tuple[float, float]:
    """Its intercept and slope, neither below 0. They are medians, as one request in a few meets a hiccup."""
    far = max(x for x, _ in points) / 4
    slope = max(0.0, median([(b - a) / (n - m) for m, a in points for n, b in points if n - m >= far] or [0]))
    return max(0.0, median(y - slope * x for x, y in points)), slope


def _with_pauses(run: Sequence[TimedStep]) -> Iterator[tuple[StepWork, float]]:
    for step, following in zip(run, [*run[1:], None], strict=False):
        pause_s = following.start_s - step.start_s - step.seconds if following else 0.0
        yield step.work, step.seconds + (pause_s if 0 < pause_s < min(_BETWEEN_STEPS_S, step.seconds) else 0)


def _bends(most: float) -> list[int]:
    """None near the end, where a few noisy steps would set the slope of all beyond."""
    return [1 << power for power in range(max(1, int(most).bit_length() - 2))]


def _points(least_s: float, bends: Sequence[int], slopes: Sequence[float]) -> Points:
    points = [(0.0, float(least_s)), (1.0, float(least_s))]
    for bend, slope in zip(bends, np.cumsum(slopes), strict=True):
        points.append((2.0 * bend, points[-1][1] + float(slope) * bend))
    return tuple(points)
