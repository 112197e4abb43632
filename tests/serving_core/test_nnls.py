import itertools

import numpy as np
import pytest

from serving_core.cost_model.nnls import non_negative_fit


def least_error_by_brute_force(rows, targets):
    """The best fit is the unconstrained fit of some subset of the columns."""
    errors = [np.linalg.norm(targets)]
    for count in range(1, rows.shape[1] + 1):
        for columns in itertools.combinations(range(rows.shape[1]), count):
            rates = np.linalg.lstsq(rows[:, columns], targets)[0]
            if (rates >= 0).all():
                errors.append(np.linalg.norm(rows[:, columns] @ rates - targets))
    return min(errors)


def test_the_fit_is_the_best_that_has_no_negative_rate():
    rng = np.random.default_rng(0)
    for _ in range(100):
        rows = rng.uniform(0, 1, (8, 4)) * [1, 1e2, 1e6, 1e4]  # as unlike in scale as a step's work
        targets = rng.uniform(0, 1, 8)
        rates = non_negative_fit(rows, targets)
        assert (rates >= 0).all()
        assert np.linalg.norm(rows @ rates - targets) == pytest.approx(least_error_by_brute_force(rows, targets))
