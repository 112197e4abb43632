"""Requests by their shape alone, for the load generator and the simulator alike."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from serving_core.cost_model.capacity import StepWork


class PromptSegment(NamedTuple):
    """The first `length` tokens of an endless text. Spans of one name start alike, and others share nothing."""

    name: int
    length: int


@dataclass(frozen=True, slots=True)
class Turn:
    prompt: tuple[PromptSegment, ...]
    answer: PromptSegment  # the next turn's prompt may have it

    @property
    def input_len(self) -> int:
        return sum(span.length for span in self.prompt)

    @property
    def output_len(self) -> int:
        return self.answer.length


@dataclass(frozen=True, slots=True)
class Session:
    """One user's calls. Each but the first waits for the answer before it."""

    at_s: float
    turns: tuple[Turn, ...]


@dataclass(frozen=True)
class Workload:
    sessions: tuple[Session, ...]  # by time
    concurrency: int | None = None  # a visit waits while so many others are under way
    think_s: float = 0.0  # between an answer's end and the next turn

    def turns(self) -> Iterator[Turn]:
        return (call for session in self.sessions for call in session.turns)

    @property
    def requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def rate(self) -> float | None:
        """Requests a second; None if they all come at once."""
        if not self.sessions[-1].at_s:
            return None
        return self.requests / self.sessions[-1].at_s * (len(self.sessions) - 1) / len(self.sessions)

    @property
    def shares_prefixes(self) -> bool:
        return len({call.prompt[0].name for call in self.turns()}) < self.requests

    def at_rate(self, rate: float) -> "Workload":
        """The same pattern of arrivals, faster or slower."""
        stretch = (self.rate or rate) / rate
        return replace(
            self, sessions=tuple(Session(session.at_s * stretch, session.turns) for session in self.sessions)
        )

    def fresh_tokens(self) -> list[int]:
        """Of each call's prompt, those that an unbounded cache would lack."""
        seen, counts = dict[tuple[int, int, int], tuple[int, int]](), []  # by parent, start and name: id, length
        for call in self.turns():
            parent = start = cached = 0
            for span in (*call.prompt, call.answer):
                link, known = seen.get((parent, start, span.name)) or (len(seen) + 1, 0)
                seen[parent, start, span.name] = link, max(known, span.length)
                cached += min(known, span.length)
                parent, start = link, start + span.length
            counts.append(max(1, call.input_len - cached))
        return counts

    def works(self) -> Iterator[StepWork]:
        """Of each call, with an unbounded cache."""
        for call, fresh in zip(self.turns(), self.fresh_tokens(), strict=True):
            length, steps = call.input_len, call.output_len - 1
            yield StepWork(fresh + steps, fresh * (length - fresh / 2), steps * (length + steps / 2), steps)

    def mean_work(self) -> StepWork:
        total = functools.reduce(StepWork.plus, self.works())
        return total.times(1 / self.requests)
