"""A client that stops reading, over workers in this process."""

import asyncio

import pytest

from proxy.dispatch import worker_stream
from tests.support.fake_runner import expected_answer
from tests.support.proxy import PROMPT, Client, deltas_of, route_of
from tests.support.waiting import until
from tests.support.workers import VOCAB

COUNT = 60
MOST_UNREAD = 10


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
    await anext(unread := proxy.generate(COUNT, n=n, most_unread=n * MOST_UNREAD))
    await step_until_paused(proxy, worker)
    assert worker.engine.step_stats.steps < COUNT / 2
    worker.runner.resume()
    await route_of(proxy.generate())

    deltas = await deltas_of(unread)
    for choice in range(n):
        own = [delta for delta in deltas if delta.choice == choice]
        assert [delta.token_id for delta in own] == expected_answer(PROMPT, COUNT, VOCAB, choice)
        assert (own[-1].finish.finish_reason, own[-1].finish.route.migrations) == ("length", 0)


async def test_a_client_that_does_not_read_holds_up_no_other(proxy, start_worker):
    """The two share an output stream, on which more comes for the unread one than it may be owed."""
    await proxy.add(worker := await start_worker("unified", blocks=128))
    worker.runner.pause()
    await anext(unread := proxy.generate(COUNT, most_unread=MOST_UNREAD))
    (unread_attempt,) = proxy.attempts
    await anext(read := proxy.generate(COUNT, most_unread=MOST_UNREAD))
    await until(lambda: len(worker.scheduler.requests) == 2)  # a request is accepted before it is scheduled
    tokens = []
    while len(tokens) < COUNT - 2:  # each in a step of its own, so that this client is never behind
        worker.runner.steps_allowed.release(1 if tokens else 3)  # the two prompts take three steps
        tokens.append((await asyncio.wait_for(anext(read), 60)).token_id)
    assert unread_attempt not in proxy.attempts and tokens == expected_answer(PROMPT, COUNT - 2, VOCAB)
    await read.aclose()
    worker.runner.resume()
    await route_of(unread, COUNT)


async def test_a_paused_answer_waits_for_a_worker_and_is_not_blamed_for_a_lost_one(proxy, start_worker):
    await proxy.add(lost := await start_worker("decode-1", blocks=64))
    lost.runner.pause()
    await anext(unread := proxy.generate(COUNT, most_unread=MOST_UNREAD))
    await step_until_paused(proxy, lost)
    await lost.server.stop(None)
    reading = asyncio.ensure_future(route_of(unread, COUNT))
    await until(lambda: not proxy.cluster.ready())
    await proxy.add(await start_worker("decode-2", blocks=64))
    route = await reading
    assert (route.decode_worker, route.migrations) == ("decode-2", 0)


@pytest.fixture
def saturated(monkeypatch):
    """The proxy is always behind, and the writes that it puts off never fall due."""
    for name, value in {"SATURATED_SHARE": 0, "_SATURATION_CHECK_S": 0, "_SATURATED_WRITE_PERIOD_S": 10**6}.items():
        monkeypatch.setattr(worker_stream, name, value)


async def test_a_saturated_proxy_gathers_steps_into_one_write_but_holds_no_first_or_last_token(
    proxy, start_worker, monkeypatch, saturated
):
    flushed_at, flush = [], Client.flush
    await proxy.add(worker := await start_worker("unified", blocks=64))
    worker.runner.pause()
    await anext(events := proxy.generate(9))
    (attempt,) = proxy.attempts
    monkeypatch.setattr(Client, "flush", lambda self: flushed_at.append(attempt.state.num_tokens) or flush(self))
    worker.runner.steps_allowed.release()  # the prompt takes two steps
    for count in range(1, 9):
        worker.runner.steps_allowed.release()
        await until(lambda count=count: attempt.state.num_tokens == count)
        if count == 5:
            attempt._stream._flush_late()
    worker.runner.resume()
    await route_of(events, 9)
    assert [count for count in flushed_at if count] == [1, 5, 9]


@pytest.mark.parametrize("ending", ["stop string", "lost worker"])
async def test_a_saturated_proxy_holds_no_token_of_an_attempt_that_has_ended(
    proxy, start_worker, monkeypatch, saturated, ending
):
    await proxy.add(worker := await start_worker("unified", blocks=64))
    texts = [delta.text for delta in await deltas_of(proxy.generate(COUNT))]
    count = next(n for n in range(4, COUNT) if texts[n - 1].isascii() and texts[n - 1] not in "".join(texts[: n - 1]))
    flushed_at, flush = [], Client.flush
    worker.runner.pause()
    await anext(events := proxy.generate(COUNT, stop=texts[count - 1] if ending == "stop string" else None))
    (attempt,) = proxy.attempts
    monkeypatch.setattr(Client, "flush", lambda self: flushed_at.append(attempt.state.num_tokens) or flush(self))
    while (num_tokens := attempt.state.num_tokens) < count:  # the cached prompt takes one step
        worker.runner.steps_allowed.release()
        await until(lambda num_tokens=num_tokens: attempt.state.num_tokens > num_tokens)
    if ending == "lost worker":
        proxy.dispatcher.attempts.on_worker_lost("unified")
        await until(lambda: attempt not in proxy.attempts)
    was_closed, flushed_last_at = attempt not in proxy.attempts, flushed_at[-1]
    await events.aclose()
    assert was_closed and flushed_last_at == count
