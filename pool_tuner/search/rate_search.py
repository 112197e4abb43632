"""Finds the highest rate at which enough requests meet the targets."""

import math
from collections.abc import Callable

_FIRST_STEP, _LONGEST_STEP = 1.25, 4.0


def highest_rate(
    passes: Callable[[float], bool], start: float, *, least: float, most: float, tolerance: float = 0.05
) -> float:
    """A rate that passed, within `tolerance` of one that did not; or `most`; or 0 if even `least` does not pass.

    It strides away from `start`, further each time, until the answer is bracketed, and then halves the bracket.
    """
    low, high, rate, step = 0.0, math.inf, min(max(start, least), most), _FIRST_STEP
    while True:
        low, high = (rate, high) if passes(rate) else (low, rate)
        if low >= most or high <= least or high <= low * (1 + tolerance):
            return low
        if low and high < math.inf:
            rate = math.sqrt(low * high)
        else:
            rate, step = min(low * step, most) if low else max(high / step, least), min(step**2, _LONGEST_STEP)
