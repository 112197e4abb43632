"""How long a step takes, as a worker learns it from its own steps."""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import NDArray

from serving_core.cost_model.capacity import StepWork

_MEMORY = 16  # steps of a kind
_OUTLIER = 4.0  # a step this much slower than its kind was held up by something else, such as a freeze


@dataclass(frozen=True)
class StepTime:
    """The defaults are only a guess, for a worker that has timed nothing yet."""

    fixed_s: float = 0.005
    token_s: float = 0.0005
    pair_s: float = 0.0
    key_s: float = 0.0

    def of(self, work: StepWork) -> float:
        return (
            self.fixed_s
            + self.token_s * work.tokens
            + self.pair_s * work.prefill_qk_pairs
            + self.key_s * work.decode_kv_tokens
        )

    def of_prompt(self, start: int, end: int, chunk: int) -> float:
        tokens = end - start
        return self.of(StepWork(tokens, tokens * (start + end) / 2)) + (-(-tokens // chunk) - 1) * self.fixed_s


class StepFit:
    """Keeps a recent mean for each kind of step, so that hours of decodes do not wash out what prompts cost."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, ...], tuple[int, NDArray[np.float64]]] = {}  # count; mean work, then seconds
        self._model, self._stale = StepTime(), False

    def observe(self, work: StepWork, seconds: float) -> None:
        amounts = 1, work.tokens, work.prefill_qk_pairs, work.decode_kv_tokens  # what each of the rates is paid for
        kind = tuple(int(amount).bit_length() for amount in amounts)
        count, mean = self._kinds.get(kind) or (0, np.zeros(len(amounts) + 1))
        if count:
            seconds = min(seconds, _OUTLIER * mean[-1])
        count = min(count + 1, _MEMORY)
        self._kinds[kind] = count, mean + (np.array([*amounts, max(seconds, 1e-6)]) - mean) / count
        self._stale = True

    def last_model(self) -> StepTime:
        """Without fitting anew, which is too slow for every step."""
        return self._model

    def model(self) -> StepTime:
        """The least relative error with no negative rate. It may be called while another thread observes."""
        if self._stale:
            self._stale, kinds = False, list(self._kinds.values())
            means, weights = np.array([mean for _, mean in kinds]), np.sqrt([count for count, _ in kinds])
            rows = means[:, :-1] / means[:, -1:] * weights[:, None]
            if len(np.unique(means[:, 1].astype(int) > 1)) > 1:
                known = rows if len(kinds) >= rows.shape[1] else rows[:, :2]  # too few could be fitted in any way
                self._model = StepTime(*map(float, non_negative_fit(known, weights)))
            else:  # steps of one size cannot tell the fixed cost from a token's, so only scale what is known
                guess = rows @ astuple(self._model)
                self._model = StepTime(
                    *(float(rate * (guess @ weights) / (guess @ guess)) for rate in astuple(self._model))
                )
        return self._model


def non_negative_fit(rows: NDArray[np.float64], targets: NDArray[np.float64]) -> NDArray[np.float64]:
    """Least squares with no rate below 0, by Lawson and Hanson's method. SciPy would weigh on every worker's memory."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    rows, rates = rows / scale, np.zeros(rows.shape[1])
    for _ in range(3 * len(rates)):
        used, gains = rates > 0, rows.T @ (targets - rows @ rates)
        if gains[best := int(np.argmax(np.where(used, -np.inf, gains)))] < 1e-10 or used.all():
            break
        used[best] = True
        while True:  # go towards the free fit of the rates in use, and drop the first that reaches 0
            free = np.zeros(len(rates))
            free[used] = np.linalg.lstsq(rows[:, used], targets)[0]
            if not (falling := np.flatnonzero(free < 0)).size:
                break
            shares = rates[falling] / (rates[falling] - free[falling])
            rates, used[falling[np.argmin(shares)]] = np.maximum(rates + shares.min() * (free - rates), 0), False
        rates = free
    return rates / scale
