"""What the scheduler works within, hands to a runner, and tells those who wait."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from serving_core.request import FinishReason, Request, SamplingParams, Token


@dataclass(frozen=True)
class SchedulerConfig:
    block_size: int
    batch_tokens: int  # the budget of a step
    batch_size: int  # requests that run or receive at once
    mixed_tokens: int  # prompt tokens in a step that also decodes
    waiting: int  # requests not yet admitted; the engine refuses more, which bounds the memory that prompts take
    hold_s: float  # how long a finished prefill's blocks wait for the peer
    stages: int = 1  # of a pipeline, each of which can have a step of its own
    paced: bool = False  # a step that also decodes takes no more prompt tokens than its streams' gap target allows

    def with_mixed_tokens(self, tokens: int | None) -> "SchedulerConfig":
        """None: as many as the gap target allows."""
        return replace(self, mixed_tokens=tokens or self.batch_tokens, paced=tokens is None)

    @property
    def max_num_seqs(self) -> int:
        """No more requests run than a step has tokens, so every stream advances in every step."""
        return min(self.batch_size, self.batch_tokens)


@dataclass(frozen=True)
class Chunk:
    """One request's share of a step."""

    request: Request
    start: int  # the position of `tokens[0]`
    tokens: Sequence[int]
    blocks: Sequence[int]
    sampling: SamplingParams | None  # set where the chunk reaches the request's end, and so yields a token
    follows: bool = False  # its one token is that which the step before samples; `tokens` only keeps the place
    scored: Sequence[int] = ()  # for its leading tokens, the prompt's next one, whose logprob is wanted
    copy: tuple[int, int] | None = None  # before the step, the first of these blocks is copied onto the second
    drafts: int = 0  # its last so many tokens are guesses, and each has a draw of its own

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def draws(self) -> int:
        """The tokens that it gives back: those scored, then one for each choice, and one for each draft."""
        return len(self.scored) + (self.sampling.choices if self.sampling else 0) + self.drafts

    def written(self, block_size: int) -> Sequence[int]:
        return self.blocks[self.start // block_size : (self.end - 1) // block_size + 1]


@dataclass(frozen=True)
class Admitted:
    """A request has its blocks. It comes again after a preemption."""

    request: Request
    hit_tokens: int


@dataclass(frozen=True)
class Sampled:
    request: Request
    token: Token
    finish_reason: FinishReason | None
    choice: int = 0


@dataclass(frozen=True)
class Dropped:
    """The scheduler ended a request unasked."""

    request: Request
    reason: str


Event = Admitted | Sampled | Dropped
