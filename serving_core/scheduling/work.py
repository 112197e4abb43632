"""Counts the work of a step or a request, in the terms of the cost model."""

from collections.abc import Sequence

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime
from serving_core.request import Phase, Request
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.outputs import Chunk


def step_work_of(chunks: Sequence[Chunk]) -> StepWork:
    tokens = pairs = keys = draws = 0.0
    for chunk in chunks:
        tokens, draws = (
            tokens + (count := len(chunk.tokens)),
            draws + (chunk.sampling is not None) + chunk.num_draft_tokens,
        )
        if chunk.num_draft_tokens:
            keys, pairs = keys + chunk.start, pairs + chunk.num_draft_tokens * chunk.start
        elif count > 1:
            pairs += count * (chunk.start + count / 2)
        else:
            keys += chunk.start
    return StepWork(tokens, pairs, keys, draws)


def backlog_s(request: Request, step: StepTime, config: SchedulerConfig) -> float:
    """What is left of its prompt on the worker that has it open."""
    if request.phase is Phase.DECODE or request.num_uncomputed_tokens <= 1:
        return 0.0
    return step.of_prompt(request.num_computed_tokens, len(request.tokens), config.batch_tokens)
