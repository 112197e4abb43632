"""Who is blamed for a lost worker, where a draining worker's streams end, and what the operator is told of both."""

import asyncio
import logging
import time
from collections import Counter

import grpc
import pytest

from proxy.dispatch import retry_policy
from proxy.errors import ApiError
from proxy.monitoring.cluster_status import describe_workers
from proxy.monitoring.worker_events import WorkerEvents
from serving_core.directory.mirror import LIFETIME_S
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from tests.support.generate_call import GenerateCall
from tests.support.proxy import in_both_ways, route_of
from tests.support.waiting import free_port, until


async def busy_worker(proxy, start_worker, name):
    """Its step under way is another request's, and never ends."""
    worker = await start_worker(name)
    worker.runner.pause()
    engine_request = pb.EngineRequest(prompt=[9] * 4, sampling=pb.SamplingParams(max_tokens=4))
    worker.other_call = GenerateCall(proxy.cluster.channels, worker.info, engine_request)
    await until(lambda: worker.scheduler.running)
    await proxy.add(worker)
    return worker


def queued_on(proxy):
    return {attempt.decision.decode for attempt in proxy.attempts if attempt.state.queued}


async def test_a_request_that_only_waited_in_the_queues_of_workers_that_died_is_not_blamed(proxy, start_worker):
    worker = await busy_worker(proxy, start_worker, "unified-1")
    answer = asyncio.create_task(route_of(proxy.generate()))
    for name in ("unified-2", "unified-3", "unified-4"):
        await until(lambda: answer.done() or any(attempt.state.accepted for attempt in proxy.attempts))
        assert not answer.done(), answer.exception()
        await until(lambda: worker.scheduler.waiting)  # noqa: B023
        lost, worker = worker, await busy_worker(proxy, start_worker, name)
        await lost.server.stop(None)
        await until(lambda: answer.done() or worker.scheduler.waiting)  # noqa: B023
    worker.runner.resume()
    route = await answer
    assert (route.decode_worker, route.migrations) == ("unified-4", 3)


@in_both_ways
async def test_a_request_that_left_the_queues_of_two_workers_that_died_is_blamed(proxy, start_worker):
    workers = [await busy_worker(proxy, start_worker, "unified-1")]
    answer = asyncio.create_task(route_of(proxy.generate()))
    for name in ("unified-2", "unified-3"):
        await until(lambda: workers[-1].scheduler.waiting and queued_on(proxy))
        workers[-1].runner.steps_allowed.release()
        await until(lambda: not queued_on(proxy))
        workers.append(await busy_worker(proxy, start_worker, name))
        await workers[-2].server.stop(None)
    with pytest.raises(ApiError) as failure:
        await answer
    assert failure.value.body()["error"]["code"] == "workers_lost"
    workers[-1].other_call.cancel()


async def test_a_split_request_is_not_blamed_for_decode_workers_that_died_while_it_waited_for_its_prefill(
    proxy, start_worker, monkeypatch
):
    monkeypatch.setattr(retry_policy, "PREFIX_TIMEOUT_S", 0)
    await busy_worker(proxy, start_worker, "prefill")
    await proxy.add(decode := await start_worker("decode-1"))
    await anext(events := proxy.generate())
    answer = asyncio.create_task(route_of(events))
    for name in ("decode-2", "decode-3"):
        await until(lambda: decode.info.id in queued_on(proxy))  # noqa: B023
        lost, decode = decode, await start_worker(name)
        await proxy.add(decode)
        await lost.server.stop(None)
    await until(lambda: decode.engine.open_requests)
    proxy.cluster.mirror.remove("prefill")
    proxy.dispatcher.attempts.on_worker_lost("prefill")
    assert (await answer).decode_worker == "decode-3"


@pytest.mark.parametrize("stage", ["queued", "prefilling"])
async def test_a_silent_prefill_worker_does_not_put_the_decode_worker_out_of_rotation(
    proxy, start_worker, monkeypatch, caplog, stage
):
    if stage == "queued":
        await busy_worker(proxy, start_worker, "prefill")
    else:
        await proxy.add(prefill := await start_worker("prefill"))
        prefill.runner.pause()
    await proxy.add(await start_worker("decode"))
    await anext(events := proxy.generate())
    answer = asyncio.create_task(route_of(events))
    await until(lambda: bool(queued_on(proxy)) == (stage == "queued"))

    monkeypatch.setattr(retry_policy, "RETRY_INTERVAL_S", 10**6)  # the decode worker must take it back with no wait
    monkeypatch.setattr(
        proxy.cluster._health, "ask_load", lambda entry, _: asyncio.sleep(0, entry.info.id != "prefill")
    )
    proxy.cluster.mirror.workers["prefill"].heard_at -= LIFETIME_S
    await until(lambda: answer.done() or proxy.states()["decode"] != "ready")
    assert proxy.states() == {"decode": "ready"}
    route = await answer
    assert (route.prefill_worker, route.decode_worker) == (None, "decode")
    assert "Worker prefill was lost in mid-request" in caplog.text
    noted = [(event.kind, event.worker) for event in proxy.cluster.events.recent()]
    assert noted[-2:] == [("lost", "prefill"), ("moved", "prefill")]


def drain(proxy, worker, finish_s=60):
    """With no time to finish. The proxy hears of each change at once."""
    announce = worker.service._announce

    def announce_to_the_proxy():
        announce()
        proxy.cluster.mirror.revise(worker.info)

    worker.service._announce = announce_to_the_proxy
    return asyncio.create_task(worker.service.drain(0, finish_s))


async def stream_on(proxy, worker):
    await proxy.add(worker)
    worker.runner.pause()
    await anext(events := proxy.generate())
    await until(lambda: worker.scheduler.running)
    return asyncio.create_task(route_of(events))


async def proxy_has_considered(proxy):
    """Whether to move the streams of the workers that are migrating."""
    listener, considered = proxy.coordinator, asyncio.Event()
    consider = listener.on_workers_migrating
    listener.on_workers_migrating = lambda names: (consider(names), considered.set())
    await considered.wait()


@pytest.mark.parametrize("other", ["none", "draining too", "too small"])
async def test_the_last_worker_to_drain_finishes_its_requests(proxy, start_worker, other):
    answer = await stream_on(proxy, last := await start_worker("unified-last"))
    if other != "none":
        await proxy.add(second := await start_worker("unified-2", blocks=2 if other == "too small" else 32))
    if other == "draining too":
        await drain(proxy, second)
    draining = drain(proxy, last)
    await proxy_has_considered(proxy)
    last.runner.resume()
    route = await answer
    assert (route.decode_worker, route.migrations) == ("unified-last", 0)
    draining.cancel()


async def test_a_stream_comes_back_if_its_new_worker_had_just_drained_too(proxy, start_worker):
    answer = await stream_on(proxy, last := await start_worker("unified-last"))
    await proxy.add(second := await start_worker("unified-2"))
    await second.service.drain(1, 0)  # of which the proxy has not heard
    proxy.cluster._health.ask_load = lambda *arguments: asyncio.sleep(0, True)
    draining = drain(proxy, last)
    await until(lambda: [event for event in proxy.cluster.events.recent() if event.kind == "moved"])
    last.runner.resume()
    assert (await answer).decode_worker == "unified-last"
    await draining


@in_both_ways
async def test_a_worker_that_joins_takes_the_last_ones_streams_and_each_step_is_logged(proxy, start_worker, caplog):
    caplog.set_level(logging.INFO, "proxy")
    answer = await stream_on(proxy, old := await start_worker("unified-old"))
    draining = drain(proxy, old)
    await proxy_has_considered(proxy)
    await proxy.add(new := await start_worker("unified-new"))
    route = await answer
    assert (route.decode_worker, route.migrations) == ("unified-new", 1)
    draining.cancel()
    proxy.cluster.mirror.apply(pb.Report(worker=old.info, leaving=True), 0)
    await until(lambda: proxy.cluster.events.recent()[-1].kind == "left")
    await new.server.stop(None)
    proxy.cluster.mirror.workers["unified-new"].heard_at = time.monotonic() - 60
    await until(lambda: not proxy.cluster.mirror.workers)

    events = [event for event in proxy.cluster.events.recent() if event.kind not in ("release", "unreachable")]
    assert [(event.kind, event.worker) for event in events] == [
        ("joined", "unified-old"),
        ("draining", "unified-old"),
        ("joined", "unified-new"),
        ("moved", "unified-old"),
        ("left", "unified-old"),
        ("lost", "unified-new"),
    ]
    assert all(event.text in caplog.text for event in events if event.kind != "moved")
    assert "The stream has moved from unified-old to unified-new." in caplog.text


async def test_the_last_worker_gives_up_at_its_bound(proxy, start_worker, monkeypatch):
    monkeypatch.setattr(retry_policy, "WORKER_TIMEOUT_S", 0)
    answer = await stream_on(proxy, last := await start_worker("unified"))
    draining = drain(proxy, last, finish_s=0)
    with pytest.raises(ApiError) as failure:
        await answer
    assert failure.value.status == 503
    draining.cancel()


def test_a_drains_many_moves_are_one_event_among_a_bounded_number():
    events = WorkerEvents()
    for number in range(200):
        events.note("joined", f"w{number}", "")
    for _ in range(2000):
        events.note_move("w1")
    assert len(events.recent()) == 50
    assert [(event.count, event.text) for event in events.recent()[-2:]] == [
        (1, ""),
        (2000, "2000 streams moved off w1."),
    ]


async def test_a_worker_that_reports_but_cannot_be_dialled_shows_why_and_stays_out(proxy, start_worker):
    await proxy.add(sound := await start_worker("unified"))
    astray = pb.WorkerInfo()
    astray.CopyFrom(sound.info)
    astray.id, astray.address = "astray", f"127.0.0.1:{free_port()}"
    proxy.cluster.mirror.apply(pb.Report(worker=astray, sequence=1), time.monotonic())
    await until(lambda: proxy.states()["astray"] == "unreachable")  # with no request sent to it
    proxy.cluster.mirror.apply(pb.Report(worker=astray, sequence=2), time.monotonic())
    assert proxy.states()["astray"] == "unreachable"
    first, second = await describe_workers(proxy.cluster)
    assert (first["unreachable"], first["fix"]) == (None, None)
    assert astray.address in second["unreachable"] and "refused" in second["unreachable"]
    assert "--advertise-host" in second["fix"]


async def test_a_worker_whose_loop_is_busy_loses_none_of_thousands_of_calls(start_worker):
    """The blocking client holds this loop, which is the worker's, up while the calls arrive."""
    worker = await start_worker("unified")
    with grpc.insecure_channel(worker.info.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = stubs.WorkerStub(channel)
        calls = [stub.TakeSteps.future(worker.peer) for _ in range(1800)]
        with pytest.raises(grpc.RpcError):
            stub.TakeSteps(worker.peer, timeout=0.3)
        codes = await asyncio.to_thread(lambda: Counter(call.code() for call in calls))
    assert codes == {grpc.StatusCode.OK: len(calls)}
