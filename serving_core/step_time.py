"""How long a step takes, as a worker learns it from its own steps."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from serving_core.step import Chunk

Work = tuple[float, float, float, float]  # 1; tokens; prompts' query-key pairs; decodes' keys

_MEMORY = 16  # steps of a kind
_OUTLIER = 4.0  # a step this much slower than its kind was held up by something else, such as a freeze


@dataclass(frozen=True)
class StepTime:
    """The defaults are only a guess, for a worker that has timed nothing yet."""

    fixed_s: float = 0.005
    token_s: float = 0.0005
    pair_s: float = 0.0
    key_s: float = 0.0

    def of(self, work: Work) -> float:
        return sum(rate * amount for rate, amount in zip(astuple(self), work, strict=True))

    def of_prompt(self, start: int, end: int, chunk: int) -> float:
        tokens = end - start
        return self.of((-(-tokens // chunk), tokens, tokens * (start + end) / 2, 0))


def work_of(chunks: Sequence[Chunk]) -> Work:
    tokens = pairs = keys = 0.0
    for chunk in chunks:
        tokens += (count := len(chunk.tokens))
        if count > 1:
            pairs += count * (chunk.start + count / 2)
        else:
            keys += chunk.start
    return 1, tokens, pairs, keys


class StepFit:
    """Keeps a recent mean for each kind of step, so that hours of decodes do not wash out what prompts cost."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, ...], tuple[int, NDArray[np.float64]]] = {}  # count; mean work, then seconds
        self._model, self._stale = StepTime(), False

    def observe(self, work: Work, seconds: float) -> None:
        kind = tuple(int(amount).bit_length() for amount in work)
        count, mean = self._kinds.get(kind) or (0, np.zeros(len(work) + 1))
        if count:
            seconds = min(seconds, _OUTLIER * mean[-1])
        count = min(count + 1, _MEMORY)
        self._kinds[kind] = count, mean + (np.array([*work, max(seconds, 1e-6)]) - mean) / count
        self._stale = True

    def model(self) -> StepTime:
        """The least relative error with no negative rate. It may be called while another thread observes."""
        if self._stale:
            self._stale, kinds = False, list(self._kinds.values())
            means, weights = np.array([mean for _, mean in kinds]), np.sqrt([count for count, _ in kinds])
            rows = means[:, :-1] / means[:, -1:] * weights[:, None]
            if len(np.unique(means[:, 1].astype(int) > 1)) > 1:
                known = rows if len(kinds) >= rows.shape[1] else rows[:, :2]  # too few could be fitted in any way
                self._model = StepTime(*map(float, _non_negative_fit(known, weights)))
            else:  # steps of one size cannot tell the fixed cost from a token's, so only scale what is known
                guess = rows @ astuple(self._model)
                self._model = StepTime(
                    *(float(rate * (guess @ weights) / (guess @ guess)) for rate in astuple(self._model))
                )
        return self._model


def _non_negative_fit(rows: NDArray[np.float64], targets: NDArray[np.float64]) -> NDArray[np.float64]:
    scale = np.maximum(np.abs(rows).max(axis=0), 1e-30)
    rows, width, fits = rows / scale, rows.shape[1], []
    for used in (list(subset) for size in range(width, 0, -1) for subset in combinations(range(width), size)):
        rates = np.zeros(width)
        rates[used] = np.linalg.lstsq(rows[:, used], targets)[0]
        if (rates >= 0).all():
            fits.append(rates)
            if len(used) == width:
                break
    return min(fits, key=lambda rates: float(np.square(rows @ rates - targets).sum())) / scale
