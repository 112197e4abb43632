"""What changes a request's logits before it is sampled: penalties, biases, `min_tokens` and a grammar.

All of it follows from the request's settings and tokens. So any worker can take up an answer at any point.
"""

import copy
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serving_core.logits.grammar import Grammar, failure_of
from serving_core.logits.mask_cost import MaskCost
from serving_core.sampling import SamplingParams

Ids = NDArray[np.int64]
Mask = NDArray[np.uint8]  # a bit for each token, lowest first; it may run past the vocabulary


@dataclass(frozen=True)
class LogitsUpdate:
    """To be applied in this order. No id is twice in one array."""

    repeated: Ids  # their logits are divided by `repetition_penalty`, or multiplied where negative
    repetition_penalty: float
    shifted: Ids
    shifts: NDArray[np.float32]
    allowed: Mask | None


class LogitsProcessor:
    """One answer's adjustments, token by token."""

    def __init__(
        self, sampling: SamplingParams, prompt: Sequence[int], grammar: Grammar | None, *, has_siblings: bool = False
    ) -> None:
        self.failure: str | None = None
        self.grammar = grammar
        self.mask_cost = MaskCost(grammar.compile_s if grammar else 0.0, has_siblings=has_siblings)
        self._sampling, self._prompt = sampling, prompt
        self._matcher: LLMatcher | None = None
        self._matched = 0  # tokens of the answer that the matcher has consumed
        self._mask: Mask | None = None  # after those
        self._answer = Counter[int]()
        self._length = 0
        self._repeated: Ids | None = None

    @classmethod
    def of(
        cls, sampling: SamplingParams, prompt: Sequence[int], grammar: Grammar | None = None
    ) -> "LogitsProcessor | None":
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        needed = penalised or sampling.logit_bias or sampling.min_tokens or grammar is not None
        return cls(sampling, prompt, grammar) if needed else None

    @property
    def has_grammar(self) -> bool:
        return self.grammar is not None

    def for_child(self) -> "LogitsProcessor":
        """For one of the prompt's choices."""
        return LogitsProcessor(self._sampling, self._prompt, self.grammar, has_siblings=True)

    def update_after(self, answer: Sequence[int]) -> LogitsUpdate:
        """For the token that follows `answer`, which extends the answer of the call before."""
        sampling = self._sampling
        allowed = self.mask_after(answer) if self.has_grammar else None
        answer = self._whole(answer)
        new = list(answer[self._length :])
        self._length = len(answer)
        self._answer.update(new)
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._answer.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        if self._length < sampling.min_tokens and allowed is None:
            shifts |= dict.fromkeys(sampling.stop_token_ids, -np.inf)
        shifted, amounts = np.fromiter(shifts, np.int64), np.fromiter(shifts.values(), np.float32)
        return LogitsUpdate(self._seen(new), sampling.repetition_penalty, shifted, amounts, allowed)

    def update_after_drafts(self, answer: Sequence[int], drafts: Sequence[int]) -> LogitsUpdate:
        """For the token that would follow `drafts`. They leave no trace."""
        twin = copy.copy(self)
        twin._answer, twin._matcher = self._answer.copy(), self._matcher and self._matcher.deep_copy()
        return twin.update_after([*answer, *drafts])

    def mask_after(self, answer: Sequence[int], drafts: Sequence[int] = ()) -> Mask:
        """What the grammar and `min_tokens` allow after `answer` and `drafts`. The drafts leave no trace."""
        if drafts:
            twin = copy.copy(self)
            twin._matcher = self._matcher and self._matcher.deep_copy()
            return twin.mask_after([*answer, *drafts])
        if self._mask is None or not self.has_mask_after(len(answer)):
            self._mask = self._compute_mask(self._whole(answer))
        return self._mask

    def has_mask_after(self, generated: int) -> bool:
        """Whether `mask_after` has nothing to compute for an answer of that many tokens."""
        return self._mask is not None and self._matched == self._sampling.num_resumed_tokens + generated

    def _compute_mask(self, answer: Sequence[int]) -> Mask:
        assert self.grammar
        if self._matcher is None:
            self._matcher = self.grammar.start.deep_copy()
        started_s = time.thread_time()
        self._matcher.consume_tokens(list(answer[self._matched :]))
        self._matched = len(answer)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.mask_cost.observe(time.thread_time() - started_s)
        if self._matcher.is_error():
            self.failure = failure_of(self._matcher)
            return np.zeros_like(mask)  # llguidance would allow the end token, which would pass for a good ending
        if len(answer) < self._sampling.min_tokens:
            return _without_stops(mask, self._sampling.stop_token_ids)
        return mask

    def _whole(self, answer: Sequence[int]) -> Sequence[int]:
        """With the start that another worker gave it."""
        num_resumed_tokens = self._sampling.num_resumed_tokens
        return [*self._prompt[-num_resumed_tokens:], *answer] if num_resumed_tokens else answer

    def _seen(self, new: Sequence[int]) -> Ids:
        if self._sampling.repetition_penalty == 1:
            return np.empty(0, np.int64)
        if self._repeated is None:
            self._repeated = np.unique(np.array([*self._prompt, *new], np.int64))
        elif unseen := [token for token in set(new) if token not in self._repeated]:
            self._repeated = np.append(self._repeated, unseen)
        return self._repeated


def _without_stops(mask: Mask, stops: frozenset[int]) -> Mask:
    """A grammar that allows nothing else may still end."""
    rest = mask.copy()
    for token in stops:
        rest[token // 8] &= 0xFF ^ (1 << token % 8)
    return rest if rest.any() else mask
