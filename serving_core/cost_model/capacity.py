"""How much traffic one worker can keep up with, were it perfectly even.

A worker is at its most efficient when its steps are as long as they may be, since each has a fixed cost. So take the
longest period between steps that the limits allow, and ask whether a step over what arrives in that period fits in it.
With 100 tokens a second to decode and a gap target of 0.1 s, that is whether a step of 10 streams takes under 0.1 s.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

_HALVINGS = 20


class StepWork(NamedTuple):
    """The work of a step, a request or a second."""

    tokens: float = 0.0  # of prompts and decodes
    prefill_qk_pairs: float = 0.0  # of a query and a key, in prompts
    decode_kv_tokens: float = 0.0  # that decodes read
    sampled_tokens: float = 0.0  # tokens sampled

    def plus(self, other: "StepWork", times: float = 1.0) -> "StepWork":
        (a, b, c, d), (e, f, g, h) = self, other
        return StepWork(a + times * e, b + times * f, c + times * g, d + times * h)

    def times(self, factor: float) -> "StepWork":
        return StepWork().plus(self, factor)

    @property
    def prompts(self) -> "StepWork":
        return StepWork(max(0.0, self.tokens - self.sampled_tokens), self.prefill_qk_pairs)

    @property
    def decodes(self) -> "StepWork":
        return StepWork(self.sampled_tokens, 0.0, self.decode_kv_tokens, self.sampled_tokens)


@dataclass(frozen=True)
class WorkerCapacity:
    step_s: Callable[[StepWork], float]
    batch_tokens: int
    mixed_tokens: int
    max_num_seqs: int
    slots: int
    tpot_s: float

    def period_s(self, each_s: StepWork) -> float:
        bounds: list[tuple[float, float]] = [(self.batch_tokens, each_s.tokens)]
        if each_s.sampled_tokens:
            bounds += [
                (self.tpot_s, 1.0),
                (self.max_num_seqs, each_s.sampled_tokens),
                (self.slots, each_s.decode_kv_tokens),
            ]
            bounds += [(self.mixed_tokens, each_s.prompts.tokens)]
        return min((most / rate for most, rate in bounds if rate > 0), default=math.inf)

    def is_short_of_slots(self, each_s: StepWork) -> bool:
        return each_s.decode_kv_tokens > 0 and self.slots / each_s.decode_kv_tokens <= self.period_s(each_s)

    def keeps_up(self, each_s: StepWork) -> bool:
        period_s = self.period_s(each_s)
        return period_s == math.inf or self.step_s(each_s.times(period_s)) <= period_s

    def headroom(self, each_s: StepWork) -> float:
        """How many times this traffic it could take. Its inverse is the number of workers that the traffic needs."""
        return largest_satisfying(lambda factor: self.keeps_up(each_s.times(factor))) if each_s.tokens else math.inf


def largest_satisfying(holds: Callable[[float], bool]) -> float:
    """The number up to which `holds` is true, between a billionth and a billion; or else 0."""
    low, high = 1e-9, 1e9
    if not holds(low):
        return 0.0
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
