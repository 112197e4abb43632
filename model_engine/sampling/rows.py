"""The rows of a step that give a token, and how each does."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_engine.sampling.sampler import GREEDY_BELOW, uniform
from serving_core.logits.processors import LogitsUpdate, Mask
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.outputs import Chunk


@dataclass(frozen=True)
class SampleRow:
    row: int
    sampling: SamplingParams
    uniform: float = 0.0
    given: int | None = None  # a prompt's own next token: it is scored, not sampled
    steered: Request | None = None
    ordinary: bool = False  # a chunk's one sample, or a draft's. A step has no more of these than it has seats.
    drafts: Sequence[int] = ()  # that it supposes
    follows: bool = False  # its row's token is that which the step before samples

    @property
    def masked(self) -> bool:
        """Whether a grammar limits it."""
        return bool(self.steered and self.steered.logits_processor and self.steered.logits_processor.has_grammar)

    def adjustment(self) -> LogitsUpdate | None:
        if (request := self.steered) is None or request.logits_processor is None:
            return None
        answer = request.tokens[request.prompt_len :]
        return (
            request.logits_processor.update_after_drafts(answer, self.drafts)
            if self.drafts
            else request.logits_processor.update_after(answer)
        )

    def mask(self, last_tokens: Sequence[int]) -> Mask:
        """For a masked draw. If it follows, `last_tokens` is the one that the request does not have yet."""
        request = self.steered
        assert request and request.logits_processor
        return request.logits_processor.mask_after([*request.tokens[request.prompt_len :], *last_tokens], self.drafts)


def sample_rows_of(chunks: Sequence[Chunk]) -> list[SampleRow]:
    """In the order in which `Scheduler.commit` takes their tokens."""
    draws, row = [], 0
    for chunk in chunks:
        if chunk.prompt_logprob_ids:
            scoring = SamplingParams(1, logprobs=chunk.request.sampling.prompt_logprobs)
            draws += [
                SampleRow(row + offset, scoring, given=token) for offset, token in enumerate(chunk.prompt_logprob_ids)
            ]
        row += len(chunk.tokens)
        if how := chunk.sampling:
            steered = chunk.request if chunk.request.logits_processor else None
            for supposed in range(chunk.num_draft_tokens + 1):
                behind, drafts = chunk.num_draft_tokens - supposed, chunk.tokens[1 : 1 + supposed]
                for choice in range(how.choice, how.choice + how.choices):
                    point = uniform(how.seed, chunk.end - behind, choice) if how.temperature >= GREEDY_BELOW else 0.0
                    ordinary = how.choices == 1
                    draws.append(
                        SampleRow(
                            row - 1 - behind, how, point, None, steered, ordinary, drafts, chunk.uses_in_flight_token
                        )
                    )
    return draws
