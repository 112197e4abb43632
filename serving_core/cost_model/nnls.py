"""Non-negative least squares, for fitting a handful of rates.

`scipy.optimize.nnls` does the same, but importing it costs every worker over 40 MB of memory and
half a second of CPU time, and SciPy adds 140 MB to the installation.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MIN_GRADIENT = 1e-10


def non_negative_fit(rows: Floats, targets: Floats) -> Floats:
    """The x >= 0 that minimises |rows @ x - targets|, by Lawson and Hanson's active set method."""
    scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-30)
    rows = rows / scale
    rates = np.zeros(rows.shape[1])
    for _ in range(3 * len(rates)):
        in_use = rates > 0
        gradient = rows.T @ (targets - rows @ rates)
        best = int(np.argmax(np.where(in_use, -np.inf, gradient)))
        if in_use.all() or gradient[best] < _MIN_GRADIENT:
            break
        in_use[best] = True
        rates = _fit_columns(rows, targets, rates, in_use)
    return rates / scale


def _fit_columns(rows: Floats, targets: Floats, rates: Floats, in_use: NDArray[np.bool_]) -> Floats:
    """Move `rates` towards the free fit of the columns in use, dropping each that reaches 0."""
    while True:
        free_fit = np.zeros(len(rates))
        free_fit[in_use] = np.linalg.lstsq(rows[:, in_use], targets)[0]
        negative = np.flatnonzero(free_fit < 0)
        if not negative.size:
            return free_fit
        steps_to_zero = rates[negative] / (rates[negative] - free_fit[negative])
        rates = np.maximum(rates + steps_to_zero.min() * (free_fit - rates), 0)
        in_use[negative[np.argmin(steps_to_zero)]] = False
