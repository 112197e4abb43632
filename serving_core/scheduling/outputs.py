"""What the scheduler works within, hands to a runner, and tells those who wait."""

from collections.abc import Sequence
from dataclasses import dataclass

from serving_core.request import Request
from serving_core.sampling import FinishReason, SamplingParams, Token


@dataclass(frozen=True)
class Chunk:
    """One request's share of a step."""

    request: Request
    start: int  # the position of `tokens[0]`
    tokens: Sequence[int]
    blocks: Sequence[int]
    sampling: SamplingParams | None  # set where the chunk reaches the request's end, and so yields a token
    uses_in_flight_token: bool = (
        False  # its one token is that which the step before samples; `tokens` only keeps the place
    )
    prompt_logprob_ids: Sequence[int] = ()  # for its leading tokens, the prompt's next one, whose logprob is wanted
    block_copy: tuple[int, int] | None = None  # before the step, the first of these blocks is copied onto the second
    num_draft_tokens: int = 0  # its last so many tokens are guesses, and each has a draw of its own

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def num_samples(self) -> int:
        """The tokens that it gives back: those scored, then one for each choice, and one for each draft."""
        return len(self.prompt_logprob_ids) + (self.sampling.choices if self.sampling else 0) + self.num_draft_tokens

    def written_blocks(self, block_size: int) -> Sequence[int]:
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
