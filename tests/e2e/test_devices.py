"""The GPU path, as real processes: in Triton's interpreter and on Gloo anywhere, and on GPUs where there are some."""

import importlib.util
import os
import shutil
import signal

import pytest

from tests.support.cluster import serving
from tests.support.tiny import Judge
from tests.support.waiting import wait_for

CUDA = ["--device=cuda", "--gpu-memory-fraction=0.2", "--kv-blocks=2048", "--max-batch-tokens=64", "--split=always"]


def wait_until_paired(cluster):
    """A cold start of NCCL can outlast the first hand-off's deadline."""
    wait_for(lambda: cluster.complete([255]).route["transferred_tokens"], 120)


def assert_split_with_transformers_tokens(cluster, folder, transport, lengths, count):
    prompts, judge = [[(length + 7 * i) % 256 for i in range(length)] for length in lengths], Judge(folder)
    answers = cluster.complete_at_once([{"prompt": prompt, "count": count} for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, logprobs = judge.greedy(prompt, count)
        assert answer.tokens == tokens and answer.logprobs == pytest.approx(logprobs, abs=2e-4)
        route = [answer.route[key] for key in ("transport", "transferred_tokens", "recomputed_tokens")]
        assert route == [transport, len(prompt), 0]


INTERPRETED = ["--kernels=triton", "--kv-dtype=float32", "--max-batch-tokens=24"]


def test_the_triton_kernels_serve_through_a_hand_off_in_the_interpreter(forked, tiny_model):
    with forked(tiny_model, *INTERPRETED, env={"TRITON_INTERPRET": "1"}) as cluster:
        assert [worker["kernels"] for worker in cluster.workers()] == ["triton"] * 2
        assert_split_with_transformers_tokens(cluster, tiny_model, "tcp", lengths=(3, 16, 41), count=5)


def test_dummy_weights_serve_from_a_config_alone(forked, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with forked(tmp_path, "--load-format=dummy", "--transport=nccl") as cluster:
        split = cluster.complete("Hello there")
        assert (split.route["transport"], split.route["transferred_tokens"]) == ("nccl", 11)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
        assert cluster.http.post("/v1/chat/completions", json=chat).json()["usage"]["completion_tokens"] == 3

        os.kill(cluster.workers(role="prefill")[0]["pid"], signal.SIGKILL)
        alone = cluster.complete("Hello there", cache_salt="afresh")
        assert alone.bits == split.bits and not alone.route["transferred_tokens"]


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param("tcp", marks=pytest.mark.gpu),
        pytest.param("ucx", marks=pytest.mark.gpu),
        pytest.param("nccl", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_a_hand_off_between_gpu_workers(tiny_model, transport):
    if transport == "ucx" and not importlib.util.find_spec("ucxx"):
        pytest.skip("ucxx is not installed on this GPU machine")
    env = dict(os.environ)
    if transport != "nccl":
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with serving("up", tiny_model, *CUDA, "--kv-dtype=float32", f"--transport={transport}", env=env) as cluster:
        assert "kernels triton with CUDA graphs" in cluster.process.output
        wait_until_paired(cluster)
        assert_split_with_transformers_tokens(cluster, tiny_model, transport, lengths=(1, 16, 41, 300, 999), count=20)

        (lost,) = cluster.workers(role="prefill")
        os.kill(lost["pid"], signal.SIGKILL)
        wait_for(lambda: [w for w in cluster.workers(role="prefill", state="ready") if w["id"] != lost["id"]])
        wait_until_paired(cluster)
        assert_split_with_transformers_tokens(cluster, tiny_model, transport, lengths=(77,), count=4)
