"""A client that stops reading, over workers in this process."""
# ruff: noqa: F811

import asyncio

import grpc
import pytest

from decode_service.service import DecodeService
from proxy.api.openai.protocol import Completion
from proxy.api.openai.to_request import to_request
from proxy.dispatch import output_queue
from tests.proxy.dispatch.test_dispatcher import PROMPT, front, route_of  # noqa: F401
from tests.support.fake_runner import expected_answer
from tests.support.waiting import until
from tests.support.workers import VOCAB

COUNT = 60


@pytest.fixture(autouse=True)
def small_inboxes(monkeypatch):
    monkeypatch.setattr(output_queue, "_REQUEST_BYTES", 500)
    monkeypatch.setattr(output_queue, "_CHOICE_BYTES", 250)


async def step_until_paused(front, worker):
    """A step at a time, as a real model gives the proxy time to act."""
    while not front.router.idle:
        steps = worker.engine.step_stats.steps
        worker.runner.steps_allowed.release()
        await until(lambda steps=steps: worker.engine.step_stats.steps > steps or front.router.idle)
    await until(lambda: not worker.scheduler.requests)


@pytest.mark.parametrize("output_stream", [True, False])
@pytest.mark.parametrize("n", [1, 3])
async def test_an_unread_answer_frees_its_worker_and_goes_on_later(front, start_worker, monkeypatch, output_stream, n):
    async def unknown(self, message, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found")

    if not output_stream:
        monkeypatch.setattr(DecodeService, "StreamOutputs", unknown)
    await front.meet(worker := await start_worker("unified", blocks=128))
    worker.runner.pause()
    order = to_request(Completion(prompt=PROMPT, max_tokens=COUNT, n=n), *front.cluster.serving())
    await anext(unread := front.dispatcher.generate(order))
    await step_until_paused(front, worker)
    assert worker.engine.step_stats.steps < COUNT / 2
    worker.runner.resume()
    await route_of(front.generate())

    pieces = [piece async for piece in unread]
    for choice in range(n):
        own = [piece for piece in pieces if piece.index == choice]
        assert [piece.tokens[0].id for piece in own] == expected_answer(PROMPT, COUNT, VOCAB, choice)
        assert (own[-1].ending.finish_reason, own[-1].ending.route["migrations"]) == ("length", 0)


async def test_a_paused_answer_waits_for_a_worker_and_is_not_blamed_for_a_lost_one(front, start_worker):
    await front.meet(lost := await start_worker("decode-1", blocks=64))
    lost.runner.pause()
    await anext(unread := front.generate(COUNT))
    await step_until_paused(front, lost)
    await lost.server.stop(None)
    reading = asyncio.ensure_future(route_of(unread, COUNT))
    await until(lambda: not front.cluster.ready())
    await front.meet(await start_worker("decode-2", blocks=64))
    route = await reading
    assert (route["decode_worker"], route["migrations"]) == ("decode-2", 0)


async def test_a_prompts_logprobs_do_not_count_as_falling_behind(front, start_worker):
    await front.meet(worker := await start_worker("unified", blocks=64))
    order = to_request(Completion(prompt=[7] * 200, max_tokens=3, echo=True, logprobs=0), *front.cluster.serving())
    worker.runner.pause()
    await anext(pieces := front.dispatcher.generate(order))
    worker.runner.resume()
    await until(lambda: worker.engine.step_stats.steps and not worker.engine.open_requests)
    assert len((await anext(pieces)).prompt_logprobs) == 199 and not front.router.idle
    await pieces.aclose()
