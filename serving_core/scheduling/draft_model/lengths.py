"""Chooses how many tokens a draft model drafts for each request, from hit rates and measured step times.

A *round* is k steps of the draft model, and the step that verifies their tokens. If each draft is right
with probability p, a request gets 1 + p + ... + p^k tokens from it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from serving_core.cost_model.step_time import StepTime

MAX_LENGTH = 8

_FIRST_HIT_RATE = 0.7  # hopeful, so that a new worker tries its draft model
_PRIOR_GUESSES = 6  # what a prior counts for
_WINDOW_GUESSES = 48  # about this many recent guesses count


class HitRate:
    """The share of recent guesses that were right. It starts from its `prior`, which learns along with it."""

    def __init__(self, prior: "HitRate | None" = None) -> None:
        self._prior = prior
        self._hits = 0.0
        self._guesses = 0.0

    @property
    def value(self) -> float:
        prior = self._prior.value if self._prior else _FIRST_HIT_RATE
        return (self._hits + _PRIOR_GUESSES * prior) / (self._guesses + _PRIOR_GUESSES)

    def observe(self, was_right: bool) -> None:
        decay = 1 - 1 / _WINDOW_GUESSES
        self._hits = decay * self._hits + was_right
        self._guesses = decay * self._guesses + 1
        if self._prior:
            self._prior.observe(was_right)


class Candidate(NamedTuple):
    """A request that could have drafts."""

    hit_rate: float
    max_length: int
    context: int  # its tokens so far


class Lengths(NamedTuple):
    """The drafts for each candidate, and the geometric mean of what they multiply each request's token rate by."""

    lengths: list[int]
    speedup: float


@dataclass(frozen=True)
class RoundCosts:
    """What a round costs, where a step without drafts has `num_requests` and takes `plain_step_s`."""

    target: StepTime
    draft: StepTime
    num_requests: int
    plain_step_s: float

    def token_s(self, context: int) -> float:
        """To draft one more token in a step of the draft model that runs anyway, and to verify it."""
        return self.draft.token_s + self.target.token_s + (self.draft.key_s + self.target.pair_s) * context

    def choose(self, candidates: Sequence[Candidate], max_drafts: int) -> Lengths:
        """The lengths that raise the product of the requests' token rates the most, with `max_drafts` in all."""
        lengths = [0] * len(candidates)
        expected_tokens = [1.0] * len(candidates)
        round_s = self.plain_step_s
        best = Lengths(list(lengths), 1.0)
        growing = sorted(range(len(candidates)), key=lambda index: -candidates[index].hit_rate)
        for length in range(1, MAX_LENGTH + 1):
            round_s += self.draft.fixed_s
            for index in growing:
                hit_rate, max_length, context = candidates[index]
                gain = hit_rate**length / expected_tokens[index]
                cost_s = self.token_s(context)
                pays = math.log1p(gain) > self.num_requests * math.log1p(cost_s / round_s)
                if pays and length <= max_length and max_drafts > 0:
                    lengths[index] = length
                    expected_tokens[index] *= 1 + gain
                    round_s += cost_s
                    max_drafts -= 1
            growing = [index for index in growing if lengths[index] == length]
            if not growing:
                break
            speedup = math.prod(expected_tokens) ** (1 / self.num_requests) * self.plain_step_s / round_s
            if speedup > best.speedup:
                best = Lengths(list(lengths), speedup)
        return best
