"""Guesses a stream's next tokens from its own text, and decides how many guesses a step is worth.

If a request's last tokens are "the quick brown", and its prompt has "the quick brown fox jumps", the draft is "fox
jumps". Every token is checked against what would have been guessed, whether or not that guess was put into a step. So a
request learns for free how often its guesses are right, and one whose guesses miss soon costs nothing.
"""

import heapq
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime
from serving_core.request import Request

MOST_DRAFTS = 15  # for one request in one step
MOST_REQUESTS = 8  # with drafts in one step. With more, it would fit no CUDA graph.

_LONGEST_SEARCH = 8  # tokens. A match grows past that by going on to be right.
_PRIORS = 0.1, 0.25, 0.5, 0.75, 0.9  # of a guess after a match of 1, 2-3, 4-7, 8-15 and more tokens
_LEARNING = 0.12
_CAUTION = 1.25  # the step-time model may be this far off
_FORGOTTEN = 64  # tokens. A trail that is further behind starts afresh.


class NgramIndex:
    """Where a request's last tokens have stood before. The tokens are kept as a string, which Python searches fast."""

    def __init__(self) -> None:
        self._text = ""
        self._source = self._matched = 0  # the `_matched` tokens before `_source` equal the last ones
        self._chances = list(_PRIORS)

    def catch_up(self, tokens: Sequence[int]) -> None:
        fresh = "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        if not self._text or len(fresh) > _FORGOTTEN:
            self._text, self._matched = self._text + fresh, 0
            self._search()
            return
        for token in fresh:
            if self._matched:
                right, kind = self._text[self._source] == token, _kind(self._matched)
                self._chances[kind] += _LEARNING * (right - self._chances[kind])
                self._source, self._matched = self._source + 1, self._matched + 1 if right else 0
            self._text += token
            self._search()

    def guesses(self, tokens: Sequence[int]) -> Iterator[tuple[int, float]]:
        """Each with the chance that it and all before it are right. A match that runs into the end goes round again."""
        chance = 1.0
        for ahead in range(MOST_DRAFTS if self._matched else 0):
            chance *= self._chances[_kind(self._matched + ahead)]
            yield tokens[self._source + ahead % (len(tokens) - self._source)], chance

    def _search(self) -> None:
        """For the latest place with a longer match."""
        text, end = self._text, len(self._text) - 1
        for length in range(self._matched + 1, _LONGEST_SEARCH + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                return
            end = self._source = start + length
            self._matched = length


def _kind(matched: int) -> int:
    return min(matched.bit_length(), len(_PRIORS)) - 1


@dataclass(frozen=True)
class NgramProposer:
    """A draft may speed its own stream up, and slows all a little. It is taken if the product of their rates rises."""

    step_time: Callable[[], StepTime]
    least_gain: float = 0.0  # as a share of a stream's rate. A device that runs a step ahead gives that up for drafts.
    _indexes: WeakKeyDictionary[Request, NgramIndex] = field(default_factory=WeakKeyDictionary)

    def propose(self, streams: Sequence[Request], room: int) -> dict[Request, list[int]]:
        """Up to `room` drafts in all, for a step that has these streams and nothing else."""
        model = self.step_time()
        step_s = plain_s = model.of(StepWork(len(streams), 0, sum(request.num_computed_tokens for request in streams)))
        if room <= 0 or _CAUTION * len(streams) * model.token_s >= step_s:
            return {}
        guesses = [self._guesses(request) for request in streams]
        drafts, expected = dict[Request, list[int]](), [1.0] * len(streams)  # tokens from the step
        offers = [(-first[1], index, first[0]) for index, own in enumerate(guesses) if (first := next(own, None))]
        offers = heapq.nsmallest(MOST_REQUESTS, offers)
        while offers and room:
            less_gain, index, token = heapq.heappop(offers)
            cost_s = model.token_s + model.pair_s * streams[index].num_computed_tokens
            if -less_gain > _CAUTION * len(streams) * cost_s / step_s:
                drafts.setdefault(streams[index], []).append(token)
                step_s, room, expected[index] = step_s + cost_s, room - 1, expected[index] * (1 - less_gain)
                if following := next(guesses[index], None):
                    heapq.heappush(offers, (-following[1] / expected[index], index, following[0]))
        gain = sum(map(math.log, expected)) / len(streams) - math.log(step_s / plain_s)
        return drafts if gain > math.log1p(self.least_gain) else {}

    def _guesses(self, request: Request) -> Iterator[tuple[int, float]]:
        if request.decodes_here and request.num_output_tokens:
            index = self._indexes[request] = self._indexes.get(request) or NgramIndex()
            index.catch_up(request.tokens)
            to_come = request.sampling.max_tokens - request.num_output_tokens
            yield from itertools.islice(index.guesses(request.tokens), to_come - 1)
