"""Counts the work of a step or a request, in the terms of the cost model."""

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime
from serving_core.request import Phase, Request
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.step import Step


def step_work_of(step: Step) -> StepWork:
    tokens = sampled_tokens = float(len(step.decodes))
    decode_kv_tokens = float(sum(step.decodes.positions))
    prefill_qk_pairs = 0.0
    for chunk in step.chunks:
        count = len(chunk.tokens)
        tokens += count
        if chunk.sampling is not None:
            sampled_tokens += 1
        if chunk.num_draft_tokens:  # it costs as much as a decode and a short prompt
            sampled_tokens += chunk.num_draft_tokens
            decode_kv_tokens += chunk.start
            prefill_qk_pairs += chunk.num_draft_tokens * chunk.start
        elif count > 1:
            prefill_qk_pairs += count * (chunk.start + count / 2)
        else:
            decode_kv_tokens += chunk.start
    return StepWork(tokens, prefill_qk_pairs, decode_kv_tokens, sampled_tokens)


def backlog_s(request: Request, step_time: StepTime, config: SchedulerConfig) -> float:
    """How long the rest of the request's prompt will take on the worker that has it open."""
    if request.phase is Phase.DECODE or request.num_uncomputed_tokens <= 1:
        return 0.0
    return step_time.of_prompt(request.num_computed_tokens, len(request.tokens), config.batch_tokens)
