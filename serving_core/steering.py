"""What changes a request's logits before it is sampled: penalties, biases, `min_tokens` and a grammar.

All of it follows from the request's settings and tokens. So any worker can take up an answer at any point.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serving_core.grammar import failure_of
from serving_core.request import Sampling

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Adjustment:
    """To be applied in this order. No id is twice in one array."""

    repeated: Ids  # their logits are divided by `repetition_penalty`, or multiplied where negative
    repetition_penalty: float
    shifted: Ids
    shifts: NDArray[np.float32]
    allowed: NDArray[np.uint8] | None  # a bit for each token, lowest first; it may run past the vocabulary


class Steering:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], start: LLMatcher | None) -> None:
        """`start` is the grammar before any token. It is only copied, so the choices of a prompt can share it."""
        self.failure: str | None = None
        self._sampling, self._prompt, self._start = sampling, prompt, start
        self._matcher: LLMatcher | None = None
        self._answer = Counter[int]()
        self._length = 0
        self._repeated: Ids | None = None

    @classmethod
    def of(cls, sampling: Sampling, prompt: Sequence[int], start: LLMatcher | None = None) -> "Steering | None":
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        needed = penalised or sampling.logit_bias or sampling.min_tokens or start is not None
        return cls(sampling, prompt, start) if needed else None

    def fresh(self) -> "Steering":
        return Steering(self._sampling, self._prompt, self._start)

    def after(self, answer: Sequence[int]) -> Adjustment:
        """For the token that follows `answer`, which extends the answer of the call before."""
        sampling = self._sampling
        if sampling.answered:
            answer = [*self._prompt[-sampling.answered :], *answer]
        new = list(answer[self._length :])
        self._length = len(answer)
        self._answer.update(new)
        allowed = self._allowed(new)
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._answer.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        if self._length < sampling.min_tokens and not _only_these(allowed, sampling.stop_token_ids):
            shifts |= dict.fromkeys(sampling.stop_token_ids, -np.inf)
        shifted, amounts = np.fromiter(shifts, np.int64), np.fromiter(shifts.values(), np.float32)
        return Adjustment(self._seen(new), sampling.repetition_penalty, shifted, amounts, allowed)

    def supposing(self, answer: Sequence[int], drafts: Sequence[int]) -> Adjustment:
        """For the token that would follow `drafts`. They leave no trace."""
        twin = copy.copy(self)
        twin._answer, twin._matcher = self._answer.copy(), self._matcher and self._matcher.deep_copy()
        return twin.after([*answer, *drafts])

    def _seen(self, new: Sequence[int]) -> Ids:
        if self._sampling.repetition_penalty == 1:
            return np.empty(0, np.int64)
        if self._repeated is None:
            self._repeated = np.unique(np.array([*self._prompt, *new], np.int64))
        elif unseen := [token for token in set(new) if token not in self._repeated]:
            self._repeated = np.append(self._repeated, unseen)
        return self._repeated

    def _allowed(self, new: list[int]) -> NDArray[np.uint8] | None:
        if self._start is None:
            return None
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(new)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if not self._matcher.is_error():
            return mask
        self.failure = failure_of(self._matcher)
        return np.zeros_like(mask)  # llguidance would allow the end token, which would pass for a good ending


def _only_these(allowed: NDArray[np.uint8] | None, tokens: frozenset[int]) -> bool:
    if allowed is None:
        return False
    return int(np.bitwise_count(allowed).sum()) == sum(int(allowed[token // 8]) >> token % 8 & 1 for token in tokens)
