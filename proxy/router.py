"""Picks the workers for a request, weighing cached prefix against load. Both are counted in prompt tokens of work."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

STREAM_COST = 128  # one more stream on a decode worker is as bad as this many prompt tokens to fetch or compute
SHORT_TAIL = 32  # so few uncached tokens cost a decode worker about as little as a hand-off does
LOCAL_SLOWDOWN = 1.5  # a decode worker computes a prompt this much slower, as it shares its steps with streams


@dataclass(frozen=True)
class Candidate:
    id: str
    role: str
    cached_tokens: int  # of this prompt


@dataclass(eq=False)
class Booking:
    """A decision, and the load that is booked for it."""

    decode: str
    prefill: str | None
    prompt_tokens: int  # still to be computed
    streams: int = 1


class Router:
    def __init__(self, *, always_split: bool) -> None:
        self._always_split = always_split
        self._streams: Counter[str] = Counter()
        self._backlog: Counter[str] = Counter()  # prompt tokens dispatched to a worker and not yet computed

    def dispatch(
        self, prompt_len: int, candidates: Sequence[Candidate], rng: random.Random, streams: int = 1
    ) -> Booking | None:
        """Choose and book at once, so that the next request of a burst sees this one. None: nobody can decode."""

        def work(worker: Candidate) -> int:
            return self._backlog[worker.id] + prompt_len - worker.cached_tokens

        decoders = [worker for worker in candidates if worker.role != "prefill"]
        prefillers = [worker for worker in candidates if worker.role == "prefill"]
        if self._always_split and prefillers:
            decoders = [worker for worker in decoders if worker.role == "decode"] or decoders
        if not decoders:
            return None
        decode = source = _cheapest(decoders, lambda worker: work(worker) + STREAM_COST * self._streams[worker.id], rng)
        if decode.role == "decode" and prefillers:
            prefill, tail = _cheapest(prefillers, work, rng), prompt_len - decode.cached_tokens
            short_tail = tail <= SHORT_TAIL and decode.cached_tokens >= 2 * tail
            quicker_alone = LOCAL_SLOWDOWN * work(decode) + SHORT_TAIL < work(prefill)
            if self._always_split or not (short_tail or quicker_alone):
                source = prefill
        booking = Booking(
            decode.id, None if source is decode else source.id, prompt_len - source.cached_tokens, streams
        )
        self._streams[decode.id] += streams
        if booking.prompt_tokens:
            self._backlog[source.id] += booking.prompt_tokens
        return booking

    def prefilled(self, booking: Booking) -> None:
        """The first token has come. Safe to call twice."""
        if booking.prompt_tokens:
            _subtract(self._backlog, booking.prefill or booking.decode, booking.prompt_tokens)
            booking.prompt_tokens = 0

    def finished(self, booking: Booking) -> None:
        """Call it once for each booking, however the request ended."""
        self.prefilled(booking)
        _subtract(self._streams, booking.decode, booking.streams)

    @property
    def idle(self) -> bool:
        return not self._streams and not self._backlog


def _cheapest(workers: Sequence[Candidate], cost: Callable[[Candidate], int], rng: random.Random) -> Candidate:
    """Ties are drawn, so that new prefixes spread over idle workers' caches."""
    return min(workers, key=lambda worker: (cost(worker), rng.random()))


def _subtract(counts: Counter[str], worker_id: str, amount: int) -> None:
    counts[worker_id] -= amount
    if not counts[worker_id]:
        del counts[worker_id]
