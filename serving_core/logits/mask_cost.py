"""Predicts the CPU time of an answer's next mask, from its grammar's compilation and the masks so far."""

_MASKS_A_COMPILATION = 8  # a grammar's costliest masks take about an eighth of its compilation
_HEAVY_COMPILE_S = 0.1
_TRIAL_MASKS = 8
_LEARNING = 0.25  # the weight of the latest mask in the mean


class MaskCost:
    """Mostly a recent mean. A heavy grammar is judged by its worst, as a wide schema is costly at each property."""

    def __init__(self, compile_s: float, *, has_siblings: bool) -> None:
        """`has_siblings`: other choices start in the same step, so a wrong first guess would be paid many times."""
        self._guess_s = compile_s / _MASKS_A_COMPILATION
        self._is_heavy = compile_s > _HEAVY_COMPILE_S
        self._masks = 0
        self._mean_s = self._worst_s = 0.0
        self.next_s = self._guess_s if self._is_heavy or has_siblings else 0.0

    def observe(self, taken_s: float) -> None:
        self._masks += 1
        self._mean_s += max(_LEARNING, 1 / self._masks) * (taken_s - self._mean_s)
        self._worst_s = max(self._worst_s, taken_s)
        if not self._is_heavy:
            self.next_s = self._mean_s
        elif self._masks < _TRIAL_MASKS:
            self.next_s = max(self._worst_s, self._guess_s)
        else:
            self.next_s = self._worst_s
