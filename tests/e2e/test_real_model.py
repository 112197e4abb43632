"""SmolLM2-135M-Instruct through real processes: the same answer on every route."""

import os

import pytest
from transformers import AutoTokenizer

from baton.settings import DEFAULT_MODEL
from tests.support.cluster import serving
from tests.support.tiny import Judge

BLOCK, CHUNK = 16, 48
LENGTHS = [1, BLOCK - 1, BLOCK, BLOCK + 1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK + 1]
STORY = (
    "In a relay race, four runners take turns to carry a baton round the track. The first starts from blocks, and each "
    "of the others sets off early, so that both are at full speed when the baton changes hands. A team of slower "
    "runners who hand over well will often beat a team of stars who do not. Coaches therefore spend more time on the "
    "exchange than on anything else, marking the track with tape and counting the strides again and again until the "
    "two runners move as one. On the day of the final, the crowd fell silent, and the"
)


@pytest.fixture(scope="module")
def story(real_model):
    tokens = AutoTokenizer.from_pretrained(real_model).encode(STORY)
    assert len(tokens) >= max(LENGTHS)
    return tokens


@pytest.fixture(scope="module")
def transformers_answers(real_model, story):
    judge = Judge(real_model)
    return {length: judge.greedy(story[:length], 8, use_cache=True) for length in LENGTHS}


@pytest.mark.parametrize("transport", ["tcp", "ucx"])
def test_the_split_path_equals_transformers_in_float32(forked, transport, story, transformers_answers):
    flags = [f"--transport={transport}", "--kv-dtype=float32", f"--max-batch-tokens={CHUNK}"]
    with forked(DEFAULT_MODEL, *flags) as cluster:
        for length, (tokens, logprobs) in transformers_answers.items():
            cold, warm = (cluster.complete(story[:length], cache_salt=str(length)) for _ in range(2))
            for answer in (cold, warm):
                assert answer.tokens == tokens
                assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)
                assert answer.route["prefill_worker"] and answer.route["transport"] == transport
                assert answer.route["recomputed_tokens"] == 0
            assert (cold.cached, cold.route["transferred_tokens"]) == (0, length)
            assert (warm.cached, warm.route["transferred_tokens"]) == ((length - 1) // BLOCK * BLOCK, length % BLOCK)


@pytest.fixture(scope="module")
def requests(story):
    """Greedy and seeded, with no block in common."""
    seeded = {"temperature": 1.0, "top_p": 0.95, "top_k": 200, "seed": 7}
    return [
        {"prompt": story[i : i + n], "count": 52} | (seeded if i % 2 else {}) for i, n in enumerate([17, 18, 20, 70])
    ]


@pytest.fixture(scope="module")
def baseline(forked, requests):
    """Unified, cold, alone, unchunked, on three threads."""
    with forked(DEFAULT_MODEL, "--threads=3", roles=["unified"]) as cluster:
        answers = [cluster.complete(**request) for request in requests]
        (worker,) = cluster.workers()
    assert (worker["largest_batch"], worker["steps"], worker["preemptions"]) == (1, 4 * 52, 0)
    assert worker["kernels"].startswith("cpu")
    assert all(answer.cached == 0 and answer.route["prefill_worker"] is None for answer in answers)
    return [answer.bits for answer in answers]


def test_the_bits_are_the_same_split_chunked_batched_and_cached(forked, requests, baseline):
    with forked(DEFAULT_MODEL, "--threads=1", "--max-batch-tokens=13") as cluster:
        cold, cached = (cluster.complete_at_once(requests) for _ in range(2))
        (prefill,), (decode,) = cluster.workers(role="prefill"), cluster.workers(role="decode")
    assert [answer.bits for answer in cold] == [answer.bits for answer in cached] == baseline
    assert [answer.route["transferred_tokens"] for answer in cold] == [17, 18, 20, 70]
    assert [answer.cached for answer in cached] == [16, 16, 16, 64]
    assert prefill["steps"] >= prefill["computed_tokens"] / 13 > 8
    assert decode["largest_batch"] > 1


def test_the_bits_are_the_same_after_preemption(forked, requests, baseline):
    """Two of the short requests are admitted with three blocks each, and grow to need five."""
    with forked(DEFAULT_MODEL, "--threads=2", "--kv-blocks=8") as cluster:
        answers = cluster.complete_at_once(requests)
        (decode,) = cluster.workers(role="decode")
    assert [answer.bits for answer in answers] == baseline
    assert decode["preemptions"] > 0 and any(answer.route["recomputed_tokens"] for answer in answers)


def test_with_no_flags_the_openai_client_streams_a_chat_from_two_processes(real_model):
    with serving("up") as cluster:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(
            cluster.openai.chat.completions.create(model=DEFAULT_MODEL, messages=messages, temperature=0, stream=True)
        )
        workers = {worker["id"]: worker for worker in cluster.workers()}
        shares = [os.sched_getaffinity(w["pid"]) for w in workers.values()] if hasattr(os, "sched_getaffinity") else []
        assert "private Redis" in cluster.process.output
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "The capital of France is Paris."
    assert chunks[-1].choices[0].finish_reason == "stop"
    route = chunks[-1].baton
    prefill, decode = workers[route["prefill_worker"]], workers[route["decode_worker"]]
    assert prefill["pid"] != decode["pid"]
    assert route["transferred_tokens"] == prefill["computed_tokens"] > decode["computed_tokens"] == len(chunks) - 1
    if shares and len(os.sched_getaffinity(0)) > 1:
        assert shares[0].isdisjoint(shares[1])
