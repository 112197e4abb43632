"""The proxy's pipeline over workers in this process, where a fault can be put at an exact stage."""

import asyncio
import time
from types import SimpleNamespace

import grpc
import pytest

from decode_service.output_stream import OutputStream
from decode_service.service import DecodeService
from proxy.api.openai.protocol import Completion
from proxy.api.openai.to_request import to_request
from proxy.dispatch import dispatcher
from proxy.dispatch.dispatcher import Dispatcher
from proxy.errors import ApiError
from proxy.routing.router import Router
from proxy.routing.workers import Cluster
from serving_core.directory.mirror import LIFETIME_S, Mirror
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import ClusterAuth
from serving_core.slo import SLO
from tests.support.fake_runner import expected_answer
from tests.support.waiting import until
from tests.support.workers import VOCAB

PROMPT = list(range(10))


class Front:
    def __init__(self):
        self.router = Router(always_split=True)
        self.cluster = Cluster(Mirror(), self.router)
        self.dispatcher = Dispatcher(self.cluster)

    async def meet(self, *workers):
        for worker in workers:
            self.cluster.mirror.apply(pb.Report(worker=worker.info, sequence=1), time.monotonic())
        await until(self.cluster.ready)

    def generate(self, count=4):
        return self.dispatcher.generate(
            to_request(Completion(prompt=PROMPT, max_tokens=count), *self.cluster.serving())
        )

    def states(self):
        return {name: self.cluster.state(entry) for name, entry in self.cluster.mirror.workers.items()}


@pytest.fixture
async def front():
    front = Front()
    watching = asyncio.create_task(front.cluster.watch())
    yield front
    watching.cancel()
    await front.cluster.channels.close()
    assert front.dispatcher.in_flight == 0 and front.router.idle


async def route_of(pieces, count=4):
    pieces = [piece async for piece in pieces]
    assert [token.id for piece in pieces for token in piece.tokens] == expected_answer(PROMPT, count, VOCAB)
    return pieces[-1].ending.route


async def test_a_worker_lost_before_its_first_token_is_replaced(front, start_worker):
    lost, other = await start_worker("decode-1"), await start_worker("decode-2")
    await front.meet(lost)
    lost.runner.pause()
    await anext(pieces := front.generate())
    await front.meet(other)
    await lost.server.stop(None)
    assert (await route_of(pieces))["decode_worker"] == "decode-2"
    assert front.states() == {"decode-1": "unreachable", "decode-2": "ready"}


async def test_one_failed_hand_off_takes_a_dead_prefill_worker_out_of_rotation(front, start_worker, monkeypatch):
    monkeypatch.setattr(front.cluster.mirror, "silent", lambda now: [])  # its heartbeat never lapses
    await front.meet(lost := await start_worker("prefill-1"), await start_worker("decode-1"))
    await lost.server.stop(None)
    assert (await route_of(front.generate()))["prefill_worker"] is None
    await until(lambda: front.states() == {"prefill-1": "unreachable", "decode-1": "ready"})


async def test_an_unseeded_answer_waits_for_a_worker_and_goes_on_with_its_own_seed(front, start_worker):
    lost = await start_worker("decode-1")
    await front.meet(lost)
    lost.runner.pause()
    pieces = front.generate()
    lost.runner.steps_allowed.release(2)
    first = [await anext(pieces) for _ in range(2)][1]
    seed = lost.scheduler.running[0].sampling.seed
    await lost.server.stop(None)
    second = asyncio.ensure_future(anext(pieces))
    await until(lambda: not front.cluster.ready())
    (other := await start_worker("decode-2")).runner.pause()
    await front.meet(other)
    await until(lambda: other.scheduler.running)
    assert other.scheduler.running[0].sampling.seed == seed
    other.runner.resume()
    rest = [first, await second, *[piece async for piece in pieces]]
    assert [piece.tokens[0].id for piece in rest] == expected_answer(PROMPT, 4, VOCAB)
    assert (rest[-1].ending.route["migrations"], rest[-1].ending.route["recomputed_tokens"]) == (1, len(PROMPT))


async def test_an_answer_that_finds_no_worker_ends_in_an_error_and_never_a_stop(front, start_worker, monkeypatch):
    monkeypatch.setattr(dispatcher, "_WAIT_FOR_A_WORKER_S", 0)
    await front.meet(lost := await start_worker("decode-1"))
    lost.runner.pause()
    pieces = front.generate()
    lost.runner.steps_allowed.release(2)
    assert [len((await anext(pieces)).tokens) for _ in range(2)] == [0, 1]
    await lost.server.stop(None)
    with pytest.raises(ApiError, match="decode-1 was lost"):
        await anext(pieces)


async def test_a_full_worker_gives_a_429_before_anything_is_sent(front, start_worker):
    worker = await start_worker("unified", waiting=1)
    await front.meet(worker)
    worker.runner.pause()
    await anext(running := front.generate())
    await until(lambda: worker.scheduler.running)
    await anext(queued := front.generate())
    with pytest.raises(ApiError) as refusal:
        await anext(front.generate())
    assert (refusal.value.status, refusal.value.headers()) == (429, {"Retry-After": "1"})
    worker.runner.resume()
    await route_of(running), await route_of(queued)


async def test_workers_too_small_for_a_request_are_passed_over(front, start_worker):
    sizes = {"prefill-small": 2, "decode-small": 4, "decode-large": 32}
    await front.meet(*[await start_worker(name, blocks=blocks) for name, blocks in sizes.items()])
    for _ in range(4):
        route = await route_of(front.generate(20), 20)
        assert (route["prefill_worker"], route["decode_worker"]) == (None, "decode-large")


async def test_a_request_that_waits_on_its_prefill_counts_against_the_queue(front, start_worker):
    prefill, decode = await start_worker("prefill"), await start_worker("decode", blocks=4, waiting=1)
    await front.meet(prefill, decode)
    prefill.runner.pause()
    await anext(first := front.generate())
    await until(lambda: decode.scheduler.receiving)
    await anext(second := front.generate())
    with pytest.raises(ApiError, match="already waiting"):
        await anext(front.generate())
    prefill.runner.resume()
    await route_of(first), await route_of(second)


async def test_a_request_brings_the_proxys_gap_target_to_its_worker(front, start_worker):
    front.router.targets = SLO(tpot_s=0.037)
    await front.meet(worker := await start_worker("unified"))
    worker.runner.pause()
    await anext(pieces := front.generate())
    await until(lambda: worker.scheduler.running)
    assert worker.scheduler.running[0].tpot_s == 0.037
    await pieces.aclose()


async def test_a_default_length_leaves_every_worker_eligible(front, start_worker):
    await front.meet(await start_worker("unified-1", blocks=5), await start_worker("unified-2", blocks=6))
    order = to_request(Completion(prompt=PROMPT), *front.cluster.serving())
    assert order.prompts[0].engine_request.sampling.max_tokens == 11


async def test_a_silent_worker_is_dropped_only_if_it_does_not_answer(front, start_worker):
    cut_off, dead, replaced = [await start_worker(f"unified-{name}") for name in ("cut-off", "dead", "replaced")]
    await front.meet(cut_off, dead, replaced)
    await until(lambda: sum(notes.has_answered for notes in front.cluster._notes.values()) == 3)
    await dead.server.stop(None)
    replaced.info.id = "a new process at the same address"
    for entry in front.cluster.mirror.workers.values():
        entry.heard_at -= LIFETIME_S
    await until(lambda: not front.cluster.mirror.silent(time.monotonic()))
    assert front.states() == {"unified-cut-off": "ready"}


async def test_a_known_id_at_another_address_is_judged_afresh(start_worker):
    auth, worker = ClusterAuth("secret"), await start_worker("unified")
    cluster, forged = Cluster(Mirror(), Router(always_split=True), auth), pb.WorkerInfo()
    worker.info.signature = auth.signature(worker.info.id, worker.info.address)
    cluster.mirror.apply(pb.Report(worker=worker.info, sequence=1), 0)
    await cluster._choice.update([worker.info])
    assert cluster.ready()
    forged.CopyFrom(worker.info)
    forged.address = "127.0.0.1:2"
    cluster.mirror.apply(pb.Report(worker=worker.info, leaving=True), 0)
    cluster.mirror.apply(pb.Report(worker=forged, sequence=1), 0)
    assert not cluster.ready()
    await cluster.close()


async def test_prompts_that_wait_for_each_others_prefix_all_finish(front, start_worker, monkeypatch):
    monkeypatch.setattr(dispatcher, "_WAIT_FOR_A_PREFIX_S", 10**6)
    await front.meet(*[await start_worker(name, blocks=400) for name in ("prefill-1", "prefill-2", "decode")])
    prompts = [[3] * 200 + [n] * 60 for n in range(4)]
    order = to_request(Completion(prompt=prompts, max_tokens=2), *front.cluster.serving())
    endings = [piece.ending for piece in [piece async for piece in front.dispatcher.generate(order)] if piece.ending]
    assert len(endings) == 4 and any(ending.route["fetched_tokens"] for ending in endings)


async def test_workers_that_have_just_died_do_not_use_up_a_requests_tries(front, start_worker):
    await front.meet(*(dead := [await start_worker(f"decode-{n}") for n in range(4)]), await start_worker("prefill"))
    for worker in dead:
        await worker.server.stop(None)
    assert (await route_of(front.generate()))["decode_worker"] == "prefill"


async def test_a_silent_worker_loses_its_streams_though_its_connection_lives(front, start_worker, monkeypatch):
    await front.meet(silent := await start_worker("decode-1"))
    silent.runner.pause()
    await anext(pieces := front.generate())
    await front.meet(await start_worker("decode-2"))
    monkeypatch.setattr(front.cluster, "_ask_load", lambda entry, _: asyncio.sleep(0, entry.info.id != "decode-1"))
    front.cluster.mirror.workers["decode-1"].heard_at -= LIFETIME_S
    route = await route_of(pieces)
    assert (route["decode_worker"], route["migrations"], silent.engine.load().stalled) == ("decode-2", 1, False)


async def test_a_steps_tokens_share_one_message_and_the_trunk_closes_after_the_last(front, start_worker, monkeypatch):
    sizes, run = [], OutputStream.run

    def counting(self, context):
        return run(
            self, SimpleNamespace(write=lambda message: sizes.append(len(message.tags)) or context.write(message))
        )

    monkeypatch.setattr(OutputStream, "run", counting)
    await front.meet(worker := await start_worker("unified", blocks=64))
    worker.runner.pause()
    dispatcher = [front.generate(20) for _ in range(5)]
    for pieces in dispatcher:
        await anext(pieces)
    worker.runner.resume()
    await asyncio.gather(*(route_of(pieces, 20) for pieces in dispatcher))
    assert max(sizes) >= 4 and not front.cluster.output_streams._open


async def test_a_client_that_does_not_read_holds_up_no_other(front, start_worker):
    await front.meet(await start_worker("unified", blocks=64))
    await anext(idle := front.generate(90))
    await route_of(front.generate(90), 90)
    await route_of(idle, 90)


async def test_a_worker_without_trunks_answers_on_each_requests_own_stream(front, start_worker, monkeypatch):
    async def unknown(self, message, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found")

    monkeypatch.setattr(DecodeService, "StreamOutputs", unknown)
    await front.meet(await start_worker("unified"))
    for route in await asyncio.gather(route_of(front.generate()), route_of(front.generate())):
        assert route["migrations"] == 0


async def test_a_broken_trunk_moves_its_streams(front, start_worker, monkeypatch):
    run, broken = OutputStream.run, asyncio.Event()

    async def pour_until_broken(self, context):
        pouring = asyncio.create_task(run(self, context))
        await broken.wait()
        broken.clear()
        pouring.cancel()

    monkeypatch.setattr(OutputStream, "run", pour_until_broken)
    await front.meet(first := await start_worker("decode-1"))
    first.runner.pause()
    await anext(earlier := front.generate())  # by which time the trunk is open
    await anext(pieces := front.generate())
    await earlier.aclose()
    await front.meet(await start_worker("decode-2"))
    broken.set()
    assert (await route_of(pieces))["decode_worker"] == "decode-2"
