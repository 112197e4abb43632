"""Predicts the CPU time of an answer's next grammar mask, from the compile time and earlier masks."""

_MASKS_PER_COMPILATION = 8  # a grammar's costliest masks take about an eighth of its compilation
_HEAVY_COMPILE_S = 0.1
_TRIAL_MASKS = 8  # until so many are measured, the guess from the compilation counts too
_LEARNING_RATE = 0.25  # the weight of the latest mask in the mean


class MaskCost:
    """Predicts the time of one answer's next mask, in `next_s`. That is usually a recent mean.

    For a heavy grammar it is the worst so far, as a wide schema is costly again at each property.
    """

    def __init__(self, compile_s: float, *, has_siblings: bool) -> None:
        """With `has_siblings`, other choices start in the same step and multiply a wrong guess."""
        self._guess_s = compile_s / _MASKS_PER_COMPILATION
        self._is_heavy = compile_s > _HEAVY_COMPILE_S
        self._num_masks = 0
        self._mean_s = 0.0
        self._worst_s = 0.0
        self.next_s = self._guess_s if self._is_heavy or has_siblings else 0.0

    def observe(self, taken_s: float) -> None:
        self._num_masks += 1
        self._mean_s += max(_LEARNING_RATE, 1 / self._num_masks) * (taken_s - self._mean_s)
        self._worst_s = max(self._worst_s, taken_s)
        if not self._is_heavy:
            self.next_s = self._mean_s
        elif self._num_masks < _TRIAL_MASKS:
            self.next_s = max(self._worst_s, self._guess_s)
        else:
            self.next_s = self._worst_s
