"""Marks a request whose logits are changed before sampling, and computes its grammar's masks.

Penalties, biases and `min_tokens` are applied by the kernels: see model_engine/sampling/logits_state.py.
All of it follows from the request's parameters and tokens, so any worker can resume an answer at any point.
"""

import copy
import time
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from serving_core.logits.grammar import Grammar, failure_of
from serving_core.logits.mask_cost import MaskCost
from serving_core.sampling import SamplingParams

Mask = NDArray[np.uint8]  # a bit for each token, lowest first; it may run past the vocabulary


class LogitsProcessor:
    """Follows one answer through its grammar, if it has one."""

    def __init__(
        self, sampling: SamplingParams, prompt_len: int, grammar: Grammar | None, *, has_siblings: bool = False
    ) -> None:
        self.failure: str | None = None
        self.grammar = grammar
        self.mask_cost = MaskCost(grammar.compile_s if grammar else 0.0, has_siblings=has_siblings)
        self._sampling = sampling
        self._prompt_len = prompt_len
        self._answer_start = prompt_len - sampling.num_resumed_tokens
        self._matcher: LLMatcher | None = None
        self._num_matched = self._answer_start  # the matcher has consumed the answer up to this position
        self._mask: Mask | None = None  # for the token at that position

    @classmethod
    def of(
        cls, sampling: SamplingParams, prompt: Sequence[int], grammar: Grammar | None = None
    ) -> "LogitsProcessor | None":
        """A processor for these parameters, or None if they leave the logits as they are."""
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        needed = penalised or sampling.logit_bias or sampling.min_tokens or grammar is not None
        return cls(sampling, len(prompt), grammar) if needed else None

    def for_child(self) -> "LogitsProcessor":
        """A new processor for one of the prompt's choices."""
        return LogitsProcessor(self._sampling, self._prompt_len, self.grammar, has_siblings=True)

    def mask_after(self, tokens: Sequence[int], in_flight: Sequence[int] = (), drafts: Sequence[int] = ()) -> Mask:
        """The tokens that the grammar and `min_tokens` allow next.

        `tokens` are the request's, the prompt included, and `in_flight` has any that it is about to get.
        Together they must extend those of the last call. The `drafts` after them do not change this processor.
        """
        if drafts:
            return self._with_own_matcher().mask_after(tokens, [*in_flight, *drafts])
        if self._mask is None or self._num_matched != len(tokens) + len(in_flight):
            self._mask = self._compute_mask([*tokens[self._num_matched :], *in_flight])
        return self._mask

    def has_mask_after(self, num_output_tokens: int) -> bool:
        """Whether `mask_after` has nothing to compute, once this worker has generated that many tokens."""
        return self._mask is not None and self._num_matched == self._prompt_len + num_output_tokens

    def _with_own_matcher(self) -> "LogitsProcessor":
        clone = copy.copy(self)
        if self._matcher:
            clone._matcher = self._matcher.deep_copy()
        return clone

    def _compute_mask(self, new_tokens: list[int]) -> Mask:
        assert self.grammar
        if self._matcher is None:
            self._matcher = self.grammar.start.deep_copy()
        started_s = time.thread_time()
        self._matcher.consume_tokens(new_tokens)
        self._num_matched += len(new_tokens)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.mask_cost.observe(time.thread_time() - started_s)
        if self._matcher.is_error():
            self.failure = failure_of(self._matcher)
            # llguidance would allow the end token, which would look like a proper ending.
            return np.zeros_like(mask)
        if self._num_matched - self._answer_start < self._sampling.min_tokens:
            return _without_stops(mask, self._sampling.stop_token_ids)
        return mask


def _without_stops(mask: Mask, stops: frozenset[int]) -> Mask:
    """Forbid the stop tokens, unless the grammar allows nothing else."""
    rest = mask.copy()
    for token in stops:
        rest[token // 8] &= 0xFF ^ (1 << token % 8)
    return rest if rest.any() else mask
