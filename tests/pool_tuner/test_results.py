import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pool_tuner.report.results import Outcome, Run, percentiles, summarize
from pool_tuner.search.rate_search import highest_rate
from serving_core.slo import SLO


def test_figures_by_hand():
    outcomes = [
        Outcome(0, 1.5, "", 0.5, 10, 11),  # meets both
        Outcome(1, 3.0, "", 2.0, 20, 11),  # a late first token
        Outcome(2, 3.5, "", 0.5, 30, 11),  # slow
        Outcome(9, 1.0, "", 1.0, 40, 1),  # one token has no gap
        Outcome(1, 0.1, "500: no"),
    ]
    figures = summarize(Run(outcomes, [0.1, 0.3], [20, 10]), SLO(1, 0.2))
    expected = {"completed": 4, "failed": 1, "total_input_tokens": 100, "duration": 10, "attainment": 0.4}
    expected |= {"request_throughput": 0.4, "request_goodput": 0.2, "output_throughput": 3.4}
    expected |= {"median_ttft_ms": 750, "median_tpot_ms": 100, "mean_itl_ms": 500 / 3, "p99_itl_ms": 300}
    expected |= {"mean_e2el_ms": 2250, "max_concurrent_requests": 3}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["failures"] == {"500: no": 1}


def test_with_no_answer_there_is_no_latency():
    figures = summarize(Run([Outcome(0, 0, "refused")], []), SLO())
    assert (figures["median_ttft_ms"], figures["p99_itl_ms"], figures["request_goodput"]) == (None, None, 0)


@given(st.lists(st.tuples(st.floats(0, 100), st.integers(1, 9)), min_size=1))
def test_weighted_percentiles_are_numpys(pairs):
    values, weights = map(np.array, zip(*pairs, strict=True))
    points = (0, 50, 90, 99, 100)
    assert percentiles(values, weights, points) == pytest.approx(np.percentile(np.repeat(values, weights), points))


@given(st.floats(0.01, 5000), st.floats(0.01, 5000))
def test_the_search_finds_the_highest_rate(limit, start):
    tried = []
    found = highest_rate(lambda rate: tried.append(rate) or rate <= limit, start, least=0.1, most=1000)
    assert found == 0 if limit < 0.1 else min(limit, 1000) / 1.0501 <= found <= limit and found in tried
    assert len(tried) <= 15
