"""Changes a request's logits before sampling: penalties, biases, `min_tokens` and a grammar.

All of it follows from the request's parameters and tokens, so any worker can resume an answer at
any point.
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
    """The changes to one row of logits, in the order of the fields. No id is twice in one array."""

    repeated: Ids  # their logits are divided by `repetition_penalty`, or multiplied where negative
    repetition_penalty: float
    shifted: Ids  # `shifts` are added to their logits
    shifts: NDArray[np.float32]
    allowed: Mask | None  # None: every token


class LogitsProcessor:
    """Works out the `LogitsUpdate` for each token of one answer."""

    def __init__(
        self, sampling: SamplingParams, prompt: Sequence[int], grammar: Grammar | None, *, has_siblings: bool = False
    ) -> None:
        self.failure: str | None = None
        self.grammar = grammar
        self.mask_cost = MaskCost(grammar.compile_s if grammar else 0.0, has_siblings=has_siblings)
        self._sampling = sampling
        self._prompt = prompt
        self._matcher: LLMatcher | None = None
        self._num_matched = 0  # tokens of the answer that the matcher has consumed
        self._mask: Mask | None = None  # for the token after those
        self._counts = Counter[int]()  # of the answer's first `_num_counted` tokens
        self._num_counted = 0
        self._repeated: Ids | None = None

    @classmethod
    def of(
        cls, sampling: SamplingParams, prompt: Sequence[int], grammar: Grammar | None = None
    ) -> "LogitsProcessor | None":
        """A processor for these parameters, or None if they leave the logits as they are."""
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        needed = penalised or sampling.logit_bias or sampling.min_tokens or grammar is not None
        return cls(sampling, prompt, grammar) if needed else None

    @property
    def has_grammar(self) -> bool:
        return self.grammar is not None

    def for_child(self) -> "LogitsProcessor":
        """A new processor for one of the prompt's choices."""
        return LogitsProcessor(self._sampling, self._prompt, self.grammar, has_siblings=True)

    def update_after(self, answer: Sequence[int]) -> LogitsUpdate:
        """The update for the token after `answer`, which must extend the last call's answer."""
        allowed = self.mask_after(answer) if self.has_grammar else None
        answer = self._whole_answer(answer)
        new_tokens = list(answer[self._num_counted :])
        self._num_counted = len(answer)
        self._counts.update(new_tokens)

        shifts = self._biases_and_penalties()
        if len(answer) < self._sampling.min_tokens and allowed is None:  # else the mask does this
            shifts |= dict.fromkeys(self._sampling.stop_token_ids, -np.inf)
        return LogitsUpdate(
            repeated=self._repeated_ids(new_tokens),
            repetition_penalty=self._sampling.repetition_penalty,
            shifted=np.fromiter(shifts, np.int64),
            shifts=np.fromiter(shifts.values(), np.float32),
            allowed=allowed,
        )

    def update_after_drafts(self, answer: Sequence[int], drafts: Sequence[int]) -> LogitsUpdate:
        """The update for the token that would follow `drafts`. This processor does not change."""
        clone = self._with_own_matcher()
        clone._counts = self._counts.copy()
        return clone.update_after([*answer, *drafts])

    def mask_after(self, answer: Sequence[int], drafts: Sequence[int] = ()) -> Mask:
        """The tokens that the grammar and `min_tokens` allow after `answer` and then `drafts`.

        The drafts do not change this processor.
        """
        if drafts:
            return self._with_own_matcher().mask_after([*answer, *drafts])
        if self._mask is None or not self.has_mask_after(len(answer)):
            self._mask = self._compute_mask(self._whole_answer(answer))
        return self._mask

    def has_mask_after(self, num_output_tokens: int) -> bool:
        """Whether `mask_after` has nothing to compute for an answer of that many tokens."""
        num_tokens = self._sampling.num_resumed_tokens + num_output_tokens
        return self._mask is not None and self._num_matched == num_tokens

    def _with_own_matcher(self) -> "LogitsProcessor":
        clone = copy.copy(self)
        if self._matcher:
            clone._matcher = self._matcher.deep_copy()
        return clone

    def _biases_and_penalties(self) -> dict[int, float]:
        sampling = self._sampling
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = shifts.get(token, 0) - sampling.presence_penalty - count * sampling.frequency_penalty
        return shifts

    def _compute_mask(self, answer: Sequence[int]) -> Mask:
        assert self.grammar
        if self._matcher is None:
            self._matcher = self.grammar.start.deep_copy()
        started_s = time.thread_time()
        self._matcher.consume_tokens(list(answer[self._num_matched :]))
        self._num_matched = len(answer)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.mask_cost.observe(time.thread_time() - started_s)
        if self._matcher.is_error():
            self.failure = failure_of(self._matcher)
            # llguidance would allow the end token, which would look like a proper ending.
            return np.zeros_like(mask)
        if len(answer) < self._sampling.min_tokens:
            return _without_stops(mask, self._sampling.stop_token_ids)
        return mask

    def _whole_answer(self, answer: Sequence[int]) -> Sequence[int]:
        """The answer, with the start that another worker generated."""
        num_resumed_tokens = self._sampling.num_resumed_tokens
        return [*self._prompt[-num_resumed_tokens:], *answer] if num_resumed_tokens else answer

    def _repeated_ids(self, new: Sequence[int]) -> Ids:
        """Every id of the prompt and the answer so far, if the repetition penalty needs them."""
        if self._sampling.repetition_penalty == 1:
            return np.empty(0, np.int64)
        if self._repeated is None:
            self._repeated = np.unique(np.array([*self._prompt, *new], np.int64))
            return self._repeated
        unseen = [token for token in set(new) if token not in self._repeated]
        if unseen:
            self._repeated = np.append(self._repeated, unseen)
        return self._repeated


def _without_stops(mask: Mask, stops: frozenset[int]) -> Mask:
    """Forbid the stop tokens, unless the grammar allows nothing else."""
    rest = mask.copy()
    for token in stops:
        rest[token // 8] &= 0xFF ^ (1 << token % 8)
    return rest if rest.any() else mask
