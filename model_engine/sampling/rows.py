"""Lists the rows of a step's chunks that yield a token or a prompt logprob."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_engine.sampling.sampler import GREEDY_BELOW, seeded_uniform
from serving_core.logits.processors import Mask
from serving_core.request import Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.outputs import Chunk
from serving_core.scheduling.step import KNOWN


@dataclass(frozen=True)
class SampleRow:
    """One token to sample, or one prompt token whose logprob is wanted."""

    row: int  # in the batch
    sampling: SamplingParams
    uniform: float = 0.0  # the random number in [0, 1) that selects the token
    prompt_token: int | None = None  # the prompt's own next token, which is not sampled but looked up
    request: Request | None = None  # set only if the request has a logits processor
    # False for prompt logprobs, and for the first tokens of a request with n > 1. A step has at
    # most `max_num_seqs` regular rows, and any number of the others.
    is_regular: bool = False
    drafts: Sequence[int] = ()  # the draft tokens that this row takes to be accepted
    in_flight_sample: int = KNOWN  # as in `Decodes`

    @property
    def has_grammar(self) -> bool:
        processor = self.request and self.request.logits_processor
        return bool(processor and processor.grammar)

    def grammar_mask(self, last_tokens: Sequence[int]) -> Mask:
        """`last_tokens` are those that the step before has sampled, if this row continues from one."""
        request = self.request
        assert request and request.logits_processor
        in_flight = [] if self.in_flight_sample == KNOWN else [last_tokens[self.in_flight_sample]]
        return request.logits_processor.mask_after(request.tokens, in_flight, self.drafts)


def sample_rows_of(chunks: Sequence[Chunk], first_row: int) -> list[SampleRow]:
    """In the order in which `Scheduler.commit` takes their tokens. The chunks start at `first_row` of the batch."""
    samples: list[SampleRow] = []
    for chunk in chunks:
        if chunk.prompt_logprob_ids:
            samples += _prompt_logprob_rows(chunk, first_row)
        if chunk.sampling:
            samples += _next_token_rows(chunk, chunk.sampling, first_row)
        first_row += len(chunk.tokens)
    return samples


def _prompt_logprob_rows(chunk: Chunk, first_row: int) -> list[SampleRow]:
    sampling = SamplingParams(1, logprobs=chunk.request.sampling.prompt_logprobs)
    return [
        SampleRow(first_row + offset, sampling, prompt_token=token)
        for offset, token in enumerate(chunk.prompt_logprob_ids)
    ]


def _next_token_rows(chunk: Chunk, sampling: SamplingParams, first_row: int) -> list[SampleRow]:
    """A sample for each choice after the last real token, and then after each draft token."""
    request = chunk.request if chunk.request.logits_processor else None
    is_random = sampling.temperature >= GREEDY_BELOW
    real_tokens = len(chunk.tokens) - chunk.num_draft_tokens
    samples = []
    for accepted in range(chunk.num_draft_tokens + 1):
        length = real_tokens + accepted  # of the part of the chunk that the sample follows
        for choice in range(sampling.choice, sampling.choice + sampling.choices):
            sample = SampleRow(
                first_row + length - 1,
                sampling,
                seeded_uniform(sampling.seed, chunk.start + length, choice) if is_random else 0.0,
                request=request,
                is_regular=sampling.choices == 1,
                drafts=chunk.tokens[1 : 1 + accepted],
            )
            samples.append(sample)
    return samples
