"""How a request's tokens are to be sampled, and the record of one sampled token."""

from dataclasses import dataclass
from typing import Literal

MAX_LOGPROBS = 20
MAX_CHOICES = 128

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    logprobs: int | None = None  # how many alternatives to give beside the chosen token's own
    stop_token_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    prompt_logprobs: int | None = None  # as `logprobs`, for each token of the prompt but the first
    choices: int = 1  # answers to the one prompt
    choice: int = 0  # which of them a branch is
    num_resumed_tokens: int = (
        0  # tokens at the prompt's end that are this answer's start. `max_tokens` does not count them.
    )

    def finish_reason(self, token: int, generated: int) -> FinishReason | None:
        """Why a request ends, if it does, at `token`, its `generated`-th."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first
