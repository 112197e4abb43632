"""Requests that are costly to answer, or whose client does not read, on real processes and sockets."""

import json
import socket

import httpx
import pytest

from tests.support.tiny import byte_tokenizer
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def cluster(forked, tiny_model):
    long_name = f"--served-model-name={'m' * 20_000}"  # each event has it, so a few hundred fill the sockets
    with forked(tiny_model, "--kv-dtype=float32", "--max-model-len=4096", proxy_flags=[long_name]) as cluster:
        yield cluster


def test_an_unread_stream_is_paused_and_then_goes_on_with_the_same_bits(cluster):
    count, choices = 600, 4
    body = {"prompt": "Once", "max_tokens": count, "n": choices, "seed": 1, "logprobs": 20, "ignore_eos": True}
    body |= {"return_token_ids": True}
    small_buffer = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)])
    client = httpx.Client(base_url=cluster.url, transport=small_buffer, timeout=120)
    streamed = [[] for _ in range(choices)]

    def idle_decoder():
        [worker] = cluster.workers(role="decode")
        return worker["computed_tokens"] > before and not worker["blocks_held"] and worker

    before = cluster.workers(role="decode")[0]["computed_tokens"]
    with client, client.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        assert wait_for(idle_decoder, 120)["computed_tokens"] - before < choices * (count - 1)
        for line in response.iter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                streamed[choice["index"]] += zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)

    whole = cluster.http.post("/v1/completions", json=body)
    assert whole.headers["transfer-encoding"] == "chunked"
    for own, choice in zip(streamed, whole.json()["choices"], strict=True):
        assert own == list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


def test_an_object_with_many_optional_properties_is_answered_to_its_end(cluster):
    names = [f"p{n}" for n in range(900)]
    schema = {"type": "object", "properties": {name: {"type": "boolean"} for name in names}}
    body = {"prompt": "x", "max_tokens": 400, "seed": 1, "structured_outputs": {"json": schema}}
    body["logit_bias"] = {byte_tokenizer().token_to_id('"'): 100}  # or every object might be empty

    def texts(n):
        response = cluster.http.post("/v1/completions", json=body | {"n": n})
        assert response.status_code == 200, response.text
        return [choice["text"] for choice in response.json()["choices"]]

    several = texts(4)
    assert all(json.loads(text).keys() <= set(names) for text in several) and any(map(json.loads, several))
    assert texts(1) == several[:1]
