"""The rows of a step that give a token, and how each does."""

from collections.abc import Sequence
from dataclasses import dataclass

from model_engine.sampler import GREEDY_BELOW, uniform
from serving_core.request import Request, Sampling
from serving_core.steering import Adjustment
from serving_core.step import Chunk


@dataclass(frozen=True)
class Draw:
    row: int
    sampling: Sampling
    point: float = 0.0
    given: int | None = None  # a prompt's own next token: it is scored, not sampled
    steered: Request | None = None
    ordinary: bool = False  # a chunk's one sample, or a draft's. A step has no more of these than it has seats.
    drafts: Sequence[int] = ()  # that it supposes

    def adjustment(self, last_token: int | None = None) -> Adjustment | None:
        """`last_token` is for a chunk that follows: the request does not have it yet."""
        if (request := self.steered) is None or request.steering is None:
            return None
        answer = request.tokens[request.prompt_len :]
        if self.drafts:
            return request.steering.supposing(answer, self.drafts)
        return request.steering.after(answer if last_token is None else [*answer, last_token])


def draws_of(chunks: Sequence[Chunk]) -> list[Draw]:
    """In the order in which `Scheduler.commit` takes their tokens."""
    draws, row = [], 0
    for chunk in chunks:
        if chunk.scored:
            scoring = Sampling(1, logprobs=chunk.request.sampling.prompt_logprobs)
            draws += [Draw(row + offset, scoring, given=token) for offset, token in enumerate(chunk.scored)]
        row += len(chunk.tokens)
        if how := chunk.sampling:
            steered = chunk.request if chunk.request.steering else None
            for supposed in range(chunk.drafts + 1):
                behind, drafts = chunk.drafts - supposed, chunk.tokens[1 : 1 + supposed]
                for choice in range(how.choice, how.choice + how.choices):
                    point = uniform(how.seed, chunk.end - behind, choice) if how.temperature >= GREEDY_BELOW else 0.0
                    draws.append(Draw(row - 1 - behind, how, point, None, steered, how.choices == 1, drafts))
    return draws
