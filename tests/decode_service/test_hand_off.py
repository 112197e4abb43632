import asyncio
import contextlib

import pytest

from kv_transfer.transports.base import TransferError
from serving_core.rpc import baton_pb2 as pb
from tests.support.fake_runner import expected_answer, expected_scores
from tests.support.generate_call import GenerateCall, GenerateFailed
from tests.support.waiting import until
from tests.support.workers import BLOCK, VOCAB

PROMPT = list(range(22))  # three chunks; five blocks and a half


@pytest.fixture
async def prefill(start_worker):
    return await start_worker("prefill")


@pytest.fixture
async def decode(start_worker):
    return await start_worker("decode")


def call(decode, peer, prompt=PROMPT, count=5, tenant="", **sampling):
    sampling = pb.SamplingParams(max_tokens=count, **sampling)
    engine_request = pb.EngineRequest(prompt=prompt, tenant=tenant, sampling=sampling)
    return GenerateCall(decode.channels, decode.info, engine_request, prefill=peer)


async def route_of(stream, prompt=PROMPT, count=5):
    """Reads an answer, and checks that it is the right one."""
    outputs = await stream.outputs()
    assert [token.id for output in outputs for token in output.tokens] == expected_answer(prompt, count, VOCAB)
    assert outputs[-1].tokens[-1].finish_reason
    return [output.route for output in outputs if output.HasField("route")][-1]


@pytest.mark.parametrize("length", [1, 3, 4, 5, 8, 9, 22])
async def test_the_decode_worker_repeats_no_work(prefill, decode, length):
    route = await route_of(call(decode, prefill.peer, PROMPT[:length]), PROMPT[:length])
    assert (route.prefill_worker, route.transport) == ("prefill", "tcp")
    assert (route.transferred_tokens, route.recomputed_tokens, route.cached_tokens) == (length, 0, 0)
    assert (prefill.engine.load().computed_tokens, decode.engine.load().computed_tokens) == (length, 4)


async def test_workers_that_plan_a_step_ahead_answer_the_same(start_worker):
    prefill, decode = [await start_worker(role, blocks=12, runs_ahead=True) for role in ("prefill", "decode")]
    prompts = [PROMPT[:length] for length in (22, 1, 9, 9, 16)]
    await asyncio.gather(*(route_of(call(decode, prefill.peer, prompt, 20), prompt, 20) for prompt in prompts))
    assert decode.runner.followed > 0


@pytest.mark.parametrize("fault", [None, "transfer", "prefill"])
async def test_choices_and_prompt_logprobs_are_the_same_on_every_route(prefill, decode, fault):
    async def cut():
        await until(lambda: prefill.scheduler.held)
        raise TransferError("cut")

    if fault == "transfer":
        prefill.transport.before_send = cut
    elif fault:
        await prefill.server.stop(None)
    outputs = await call(decode, prefill.peer, choices=3, prompt_logprobs=0).outputs()
    for choice in range(3):
        tokens = [token.id for output in outputs for token in output.tokens if token.choice == choice]
        assert tokens == expected_answer(PROMPT, 5, VOCAB, choice)
    logprobs = [(token.id, token.logprob) for output in outputs for token in output.prompt_logprobs]
    assert logprobs == [(token.id, token.logprob) for token in expected_scores(PROMPT)]
    assert decode.engine.load().computed_tokens == 3 * 4 + (len(PROMPT) if fault else 0)


async def test_only_missing_blocks_cross(prefill, decode):
    await route_of(call(decode, None, PROMPT[:9], 1), PROMPT[:9], 1)
    route = await route_of(call(decode, prefill.peer))
    assert (route.transferred_tokens, decode.transport.blocks_received) == (22 - 2 * BLOCK, 4)
    route = await route_of(call(decode, prefill.peer, PROMPT[:20]), PROMPT[:20])
    assert (route.transferred_tokens, route.cached_tokens, decode.transport.blocks_received) == (0, 16, 4)


async def test_tenants_share_no_blocks(prefill, decode):
    routes = [await route_of(call(decode, prefill.peer, tenant=tenant)) for tenant in ("a", "b", "a")]
    assert [(route.cached_tokens, route.transferred_tokens) for route in routes] == [(0, 22), (0, 22), (20, 2)]


async def test_a_chunk_crosses_while_the_next_is_computed(prefill, decode):
    prefill.runner.pause()
    stream = call(decode, prefill.peer)
    for blocks in (2, 4):
        prefill.runner.steps_allowed.release()
        await until(lambda blocks=blocks: decode.transport.blocks_received == blocks)
        assert prefill.engine.load().running == 1
    prefill.runner.resume()
    assert (await route_of(stream)).transferred_tokens == 22


async def test_a_queued_prefill_holds_no_blocks_on_the_decode_worker(prefill, decode):
    prefill.runner.pause()
    ahead = call(prefill, None, [9] * 30)
    await until(lambda: prefill.scheduler.running)
    stream = call(decode, prefill.peer)
    await until(lambda: prefill.scheduler.waiting)
    assert decode.idle
    prefill.runner.resume()
    await asyncio.gather(route_of(ahead, [9] * 30), route_of(stream))


@pytest.mark.parametrize("ending", [{"count": 1}, {"stop_token_ids": expected_answer(PROMPT, 1, VOCAB)}])
async def test_the_first_token_can_end_a_request(prefill, decode, ending):
    route = await route_of(call(decode, prefill.peer, **ending), count=1)
    assert (route.prefill_worker, decode.engine.load().steps) == ("prefill", 0)


async def test_many_requests_pass_through_pools_that_fit_one(start_worker):
    prefill, decode = await start_worker("prefill", blocks=7), await start_worker("decode", blocks=7)
    prompts = [[i % 3] * (4 + i % 4 * BLOCK) for i in range(24)]
    routes = await asyncio.gather(*(route_of(call(decode, prefill.peer, p, 12), p, 12) for p in prompts))
    assert all(route.prefill_worker for route in routes) and decode.scheduler.preemptions > 0


async def test_a_fingerprint_mismatch_is_refused_by_name(start_worker, decode, caplog):
    stranger = await start_worker("prefill", weights="other")
    route = await route_of(call(decode, stranger.peer))
    assert (route.prefill_worker, route.recomputed_tokens, stranger.engine.load().steps) == ("", 22, 0)
    assert "weights is 'w', expected 'other'" in caplog.text


async def test_a_new_process_at_an_old_address_refuses(prefill, decode, caplog):
    route = await route_of(call(decode, pb.Peer(id="prefill-before", address=prefill.info.address)))
    assert route.recomputed_tokens == 22 and "this is prefill, not prefill-before" in caplog.text


async def test_a_transfer_cut_halfway_is_recomputed(prefill, decode):
    async def cut():
        raise TransferError("cut")

    prefill.runner.pause()
    stream = call(decode, prefill.peer)
    prefill.runner.steps_allowed.release()
    await until(lambda: decode.transport.blocks_received == 2)
    prefill.transport.before_send = cut
    prefill.runner.resume()
    route = await route_of(stream)
    assert (route.transferred_tokens, route.recomputed_tokens) == (0, 22)


async def test_a_prefill_worker_that_goes_away_is_recomputed_for(prefill, decode):
    prefill.runner.pause()
    stream = call(decode, prefill.peer)
    await until(lambda: decode.scheduler.receiving)
    await prefill.server.stop(None)
    route = await route_of(stream)
    assert (route.prefill_worker, route.recomputed_tokens) == ("", 22)


async def test_a_hold_that_expires_is_recomputed(start_worker, decode):
    prefill = await start_worker("prefill", hold_s=0.05)
    prefill.transport.before_send = lambda: until(lambda: not prefill.scheduler.requests)
    route = await route_of(call(decode, prefill.peer, PROMPT[:3]), PROMPT[:3])
    assert (route.transferred_tokens, route.recomputed_tokens) == (0, 3)


async def test_a_decode_worker_that_outwaits_the_hold_takes_the_cached_blocks(start_worker):
    prefill, decode = await start_worker("prefill", hold_s=0.05), await start_worker("decode", blocks=7)
    decode.runner.pause()
    ahead = call(decode, None, [7] * 22)
    await until(lambda: decode.scheduler.running)
    stream = call(decode, prefill.peer)
    await until(lambda: prefill.engine.load().computed_tokens == 22 and not prefill.engine.open_requests)
    await route_of(call(decode, prefill.peer, [1], 1), [1], 1)  # behind the hold's end, on the same connection
    decode.runner.resume()
    route, _ = await asyncio.gather(route_of(stream), route_of(ahead, [7] * 22))
    assert (route.transferred_tokens, route.recomputed_tokens) == (20, 2)


async def test_a_late_transfer_cannot_reach_blocks_that_another_request_took(start_worker, prefill):
    decode, waiting, release = await start_worker("decode", blocks=7), asyncio.Event(), asyncio.Event()

    async def deaf_to_cancellation():
        waiting.set()
        while not release.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await release.wait()

    prefill.transport.before_send = deaf_to_cancellation
    stream = call(decode, prefill.peer)
    await waiting.wait()
    await until(lambda: decode.transport.receives_begun)
    stream.cancel()
    decode.runner.pause()
    other = call(decode, None, [7] * 22)
    decode.runner.steps_allowed.release(3)
    await until(lambda: decode.engine.load().steps == 3)
    release.set()
    await until(lambda: prefill.transport.sends_begun and prefill.idle)
    decode.runner.resume()
    await route_of(other, [7] * 22)


@pytest.mark.parametrize("stage", ["prefill", "transfer", "decode"])
async def test_closing_the_stream_cancels_everything_behind_it(prefill, decode, stage):
    if stage == "transfer":
        prefill.transport.before_send = asyncio.Event().wait
    else:
        (prefill if stage == "prefill" else decode).runner.pause()
    stream = call(decode, prefill.peer, count=100)
    reached = {
        "prefill": decode.scheduler.receiving,
        "transfer": prefill.scheduler.held,
        "decode": decode.scheduler.running,
    }
    await until(lambda: reached[stage])
    stream.cancel()
    await until(lambda: not prefill.scheduler.requests and not decode.scheduler.requests)
    assert decode.engine.load().computed_tokens == 0


@pytest.mark.parametrize(("prompt", "count"), [([], 1), ([VOCAB], 1), ([1], 0), ([1], 32 * BLOCK + 1)])
async def test_a_worker_checks_a_request_for_itself(decode, prompt, count):
    with pytest.raises(GenerateFailed) as refusal:
        await call(decode, None, prompt, count).outputs()
    assert refusal.value.failure == pb.Output.INVALID


@pytest.mark.parametrize("handed_over", [False, True])
async def test_a_prompt_is_reported_early_but_an_answer_only_once_it_ends(prefill, decode, handed_over):
    async def step(count):
        last = engine.load().steps + count
        decode.runner.steps_allowed.release(count)
        await until(lambda: engine.load().steps == last)
        await asyncio.sleep(0)  # the last step's delivery is queued by now

    async def clear():
        engine.cache_changed.clear()

    engine, prompt = decode.engine, PROMPT[:BLOCK]
    prefill.transport.before_send = clear
    decode.runner.pause()
    stream = call(decode, prefill.peer if handed_over else None, prompt, 20)
    await until(lambda: decode.scheduler.running)
    if not handed_over:
        await clear()
    await step(2)
    assert engine.cache_changed.is_set() and len(engine.report(snapshot=False).stored) == 1
    engine.cache_changed.clear()
    await step(2 * BLOCK)
    assert not engine.cache_changed.is_set() and len(engine.report(snapshot=False).stored) == 2
    decode.runner.resume()
    await route_of(stream, prompt, 20)
    await until(engine.cache_changed.is_set)
