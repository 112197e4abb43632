"""The load generator, against small servers that behave as others do."""

import asyncio
import contextlib
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pool_tuner.bench.endpoint import Endpoint, connect
from pool_tuner.bench.load import send_workload
from pool_tuner.bench.sse import json_events
from pool_tuner.report.results import summarize
from pool_tuner.workloads.scenarios import WorkloadSpec, make_workload
from serving_core.errors import SetupError
from serving_core.slo import SLO

END = {"choices": [{"finish_reason": "length"}]}


async def stream(request, events):
    await (response := web.StreamResponse()).prepare(request)
    for event in events:
        data = b"data: %s\r\n\r\n" % (event if isinstance(event, bytes) else json.dumps(event).encode())
        await response.write(data[:9])
        await response.write(data[9:])
    return response


async def like_vllm(request, body):
    tokens = [{"choices": [{"text": "", "token_ids": [1000 + n]}]} for n in range(body["max_tokens"])]
    return await stream(request, [*tokens, END, b"[DONE]"])


async def strict_chat(request, body):
    if "messages" not in body or "ignore_eos" in body:
        return web.json_response({"error": {"message": "no"}}, status=400 if "messages" in body else 404)
    deltas = [{"role": "assistant"}, {"content": "Hi"}, {"content": "!"}]
    usage = {"choices": [], "usage": {"prompt_tokens": 77, "completion_tokens": 2}}
    return await stream(request, [*({"choices": [{"delta": delta}]} for delta in deltas), END, usage])


@contextlib.asynccontextmanager
async def server(answer, first=None, key=None):
    """`first` answers the trial request."""
    bodies = []

    async def handle(request):
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return web.Response(status=401)
        if request.method == "GET":
            return web.json_response({"data": [{"id": "m", "max_model_len": 500}]})
        bodies.append(await request.json())
        return await (first if first and len(bodies) == 1 else answer)(request, bodies[-1])

    app = web.Application()
    app.router.add_route("*", "/v1/{route:.*}", handle)
    async with TestServer(app) as running:
        yield str(running.make_url("")), bodies


async def bench(url, spec, **options):
    async with connect(Endpoint(url, **options)) as (client, max_model_len):
        assert max_model_len == 500
        return await send_workload(client, make_workload(spec, max_model_len)[0])


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/completions"])
async def test_lengths_are_exact_and_a_turn_repeats_the_real_answer(suffix):
    async with server(like_vllm, key="k") as (url, bodies):
        measured = await bench(url + suffix, WorkloadSpec("chat", 10, 3, turns=2, think_s=0, requests=2), key="k")
    _, first, second = (body["prompt"] for body in bodies)
    assert second[:13] == [*first, 1000, 1001, 1002] and len(second) == 23
    figures = summarize(measured.run, SLO())
    assert (figures["total_input_tokens"], figures["total_output_tokens"], len(measured.run.gaps_s)) == (33, 6, 4)


async def test_a_server_with_only_openais_chat():
    async with server(strict_chat) as (url, bodies):
        measured = await bench(url, WorkloadSpec("chat", 10, 5, turns=2, think_s=0, requests=2))
    assert [message["role"] for message in bodies[-1]["messages"]] == ["user", "assistant", "user"]
    assert bodies[-1]["messages"][1]["content"] == "Hi!"
    assert [(o.input_len, o.output_len) for o in measured.run.outcomes] == [(77, 2)] * 2
    assert (measured.num_short, len(measured.run.gaps_s)) == (2, 2)


@pytest.mark.parametrize(("spec", "together"), [({"rate": 1000}, 120), ({"concurrency": 3}, 3)])
async def test_an_open_loop_does_not_wait_for_answers_and_a_closed_one_does(spec, together):
    barrier, counts = asyncio.Barrier(together), [0]

    async def when_all_are_here(request, body):
        counts.append(counts[-1] + 1)
        await barrier.wait()
        counts.append(counts[-1] - 1)
        return await like_vllm(request, body)

    async with server(when_all_are_here, like_vllm) as (url, _):
        measured = await bench(url, WorkloadSpec(input_len=4, output_len=2, requests=120, **spec))
    assert (len(measured.run.completed), max(counts)) == (120, together)


@pytest.mark.parametrize("chunk_bytes", [1, 7, 1000])
def test_events_are_the_same_however_the_stream_is_cut(chunk_bytes):
    data = ': ping\n\ndata: {"text": "a\u2028b"}\r\n\r\ndata:{"text": ""}\n\ndata: [DONE]\n\n'.encode()
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
    assert list(json_events(chunks)) == [{"text": "a\u2028b"}, {"text": ""}]


TOKEN = {"choices": [{"text": "a"}]}


@pytest.mark.parametrize(
    ("events", "error"),
    [
        ([TOKEN], "the stream ended with no finish_reason"),
        ([], "no event stream came"),
        ([TOKEN, {"error": {"message": "lost\x1b[2J"}}, END], "in the stream: lost[2J"),
        ([b"<html>"], "the stream is not OpenAI's (JSONDecodeError)"),
        (429, "429: full"),
    ],
)
async def test_a_failure_is_a_miss_with_its_cause(events, error):
    async def fail(request, body):
        if isinstance(events, int):
            return web.json_response({"error": {"message": "full"}}, status=events)
        return await stream(request, events)

    async with server(fail, like_vllm) as (url, _):
        figures = summarize((await bench(url, WorkloadSpec("throughput", 4, 4, requests=2))).run, SLO())
    assert (figures["failures"], figures["attainment"], figures["completed"]) == ({error: 2}, 0, 0)


async def test_a_server_that_cannot_be_used_is_one_error():
    async def hang(request, body):
        await asyncio.Event().wait()

    async with server(hang, key="k") as (url, _):
        for endpoint, message in [
            (Endpoint(url), "answered 401. Give its key"),
            (Endpoint(url + "/x"), "answered 404, and named no model"),
            (Endpoint(url, "k", timeout_s=0.1), "timed out"),
            (Endpoint(url.replace("//", "//me:hunter2@")), "with no password"),
        ]:
            with pytest.raises(SetupError, match=message):
                async with connect(endpoint):
                    pass
