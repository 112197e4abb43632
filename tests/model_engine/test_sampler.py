from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from model_engine.sampling.sampler import sample
from serving_core.sampling import SamplingParams

LOGITS = np.random.default_rng(0).normal(0, 1.5, 30).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.5, 4, 1.0), (2.0, 0, 0.6), (1.3, 9, 0.8)]
)
def test_samples_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    scores = torch.tensor(LOGITS)[None]
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1).numpy()
    counts = Counter(sample(LOGITS, SamplingParams(1, temperature, top_k, top_p, seed), 3).id for seed in range(8000))
    assert set(counts) <= set(np.flatnonzero(expected))
    assert [counts[token] / 8000 for token in range(30)] == pytest.approx(expected, abs=0.015)


def test_min_p_keeps_what_transformers_keeps():
    kept = MinPLogitsWarper(0.2)(None, torch.tensor(LOGITS)[None] / 2)[0].isfinite().nonzero().flatten().tolist()
    assert {sample(LOGITS, SamplingParams(1, 2.0, min_p=0.2, seed=seed), 0).id for seed in range(2000)} == set(kept)
    assert 1 < len(kept) < len(LOGITS)


def test_randomness_is_a_function_of_seed_and_position():
    def samples(seed):
        return [sample(LOGITS, SamplingParams(1, 1.0, seed=seed), position).id for position in range(30)]

    assert samples(1) == samples(1) != samples(2)
    assert len(set(samples(1))) > 3


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-30}])
def test_the_extremes_are_greedy(fields):
    assert {sample(LOGITS, SamplingParams(1, **{"temperature": 1} | fields, seed=s), 0).id for s in range(20)} == {
        LOGITS.argmax()
    }


def test_logprobs_are_the_models_own():
    expected = torch.tensor(LOGITS).log_softmax(-1)
    token = sample(LOGITS, SamplingParams(1, temperature=3, top_k=5, seed=1, logprobs=3), 0)
    assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-6)
    assert [i for i, _ in token.top] == expected.topk(3).indices.tolist()
    assert [logprob for _, logprob in token.top] == pytest.approx(expected.topk(3).values.tolist(), abs=1e-6)


def test_logits_that_are_not_numbers_give_no_token():
    assert sample(np.array([1, np.nan], np.float32), SamplingParams(1), 0) is None


@given(
    st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=8),
    st.builds(
        SamplingParams, st.just(1), st.floats(0, 100), st.integers(0, 9), st.floats(1e-300, 1), logprobs=st.just(20)
    ),
)
def test_any_valid_settings_give_a_token(logits, sampling):
    token = sample(np.array(logits, np.float32), sampling, 0)
    assert 0 <= token.id < len(logits) == len(token.top) and token.logprob <= 0
