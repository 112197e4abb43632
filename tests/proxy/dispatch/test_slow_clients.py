"""A client that stops reading, over workers in this process."""

import asyncio

import pytest

from proxy.dispatch import output_queue
from tests.support.fake_runner import expected_answer
from tests.support.proxy import PROMPT, deltas_of, route_of
from tests.support.waiting import until
from tests.support.workers import VOCAB

COUNT = 60


@pytest.fixture(autouse=True)
def small_queues(monkeypatch):
    monkeypatch.setattr(output_queue, "_REQUEST_BYTES", 500)
    monkeypatch.setattr(output_queue, "_CHOICE_BYTES", 250)


async def step_until_paused(proxy, worker):
    """A step at a time, as a real model gives the proxy time to act."""
    while not proxy.router.idle:
        steps = worker.engine.step_stats.steps
        worker.runner.steps_allowed.release()
        await until(lambda steps=steps: worker.engine.step_stats.steps > steps or proxy.router.idle)
    await until(lambda: not worker.scheduler.requests)


@pytest.mark.parametrize("n", [1, 3])
async def test_an_unread_answer_frees_its_worker_and_goes_on_later(proxy, start_worker, n):
    await proxy.add(worker := await start_worker("unified", blocks=128))
    worker.runner.pause()
    await anext(unread := proxy.generate(COUNT, n=n))
    await step_until_paused(proxy, worker)
    assert worker.engine.step_stats.steps < COUNT / 2
    worker.runner.resume()
    await route_of(proxy.generate())

    deltas = await deltas_of(unread)
    for choice in range(n):
        own = [delta for delta in deltas if delta.choice == choice]
        assert [delta.tokens[0].id for delta in own] == expected_answer(PROMPT, COUNT, VOCAB, choice)
        assert (own[-1].finish.finish_reason, own[-1].finish.route.migrations) == ("length", 0)


async def test_a_client_that_does_not_read_holds_up_no_other(proxy, start_worker):
    """The two share an output stream, on which more comes for the unread one than its queue takes."""
    await proxy.add(worker := await start_worker("unified", blocks=128))
    worker.runner.pause()
    await anext(unread := proxy.generate(COUNT))
    (unread_attempt,) = proxy.attempts
    await anext(read := proxy.generate(COUNT))
    await until(lambda: len(worker.scheduler.requests) == 2)  # a request is accepted before it is scheduled
    tokens = []
    while len(tokens) < COUNT - 2:  # each in a step of its own, so that this client is never behind
        worker.runner.steps_allowed.release(1 if tokens else 3)  # the two prompts take three steps
        tokens += [token.id for token in (await asyncio.wait_for(anext(read), 60)).tokens]
    assert unread_attempt.paused and tokens == expected_answer(PROMPT, COUNT - 2, VOCAB)
    await read.aclose()
    worker.runner.resume()
    await route_of(unread, COUNT)


async def test_a_paused_answer_waits_for_a_worker_and_is_not_blamed_for_a_lost_one(proxy, start_worker):
    await proxy.add(lost := await start_worker("decode-1", blocks=64))
    lost.runner.pause()
    await anext(unread := proxy.generate(COUNT))
    await step_until_paused(proxy, lost)
    await lost.server.stop(None)
    reading = asyncio.ensure_future(route_of(unread, COUNT))
    await until(lambda: not proxy.cluster.ready())
    await proxy.add(await start_worker("decode-2", blocks=64))
    route = await reading
    assert (route.decode_worker, route.migrations) == ("decode-2", 0)


async def test_a_prompts_logprobs_do_not_count_as_falling_behind(proxy, start_worker):
    await proxy.add(worker := await start_worker("unified", blocks=64))
    worker.runner.pause()
    await anext(events := proxy.generate(3, [7] * 200, echo=True, logprobs=0))
    (attempt,) = proxy.attempts
    worker.runner.steps_allowed.release(200 // 8)  # the prompt's steps and no more, so that the request stays open
    await until(lambda: attempt._queue._outputs)
    assert len((await anext(events)).prompt_logprobs) == 199
    assert not attempt.paused and not proxy.router.idle
    await events.aclose()
