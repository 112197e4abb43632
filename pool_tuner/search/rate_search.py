"""Finds the highest rate at which enough requests meet the targets."""

import math
from collections.abc import Callable

_FIRST_FACTOR = 1.25
_MAX_FACTOR = 4.0


def highest_rate(
    passes: Callable[[float], bool], start: float, *, least: float, most: float, tolerance: float = 0.05
) -> float:
    """A rate that passed, within `tolerance` of one that failed; or `most`; or 0 if even `least` fails.

    It moves away from `start` by growing factors until the answer is bracketed, and then bisects.
    """
    passed = 0.0
    failed = math.inf
    rate = min(max(start, least), most)
    factor = _FIRST_FACTOR
    while True:
        if passes(rate):
            passed = rate
        else:
            failed = rate
        if passed >= most or failed <= least or failed <= passed * (1 + tolerance):
            return passed

        if not passed:
            rate = max(failed / factor, least)
        elif failed == math.inf:
            rate = min(passed * factor, most)
        else:
            rate = math.sqrt(passed * failed)
        factor = min(factor**2, _MAX_FACTOR)
