import asyncio
import contextlib
import dataclasses
from types import SimpleNamespace

import grpc
import pytest

from kv_transfer.fetch import MAX_BATCHES_PER_PEER, Fetcher
from kv_transfer.transports.base import TransferError
from serving_core.request import Phase
from serving_core.rpc import baton_pb2 as pb
from serving_core.scheduling.outputs import Sampled
from tests.support.fake_runner import FakeRunner
from tests.support.waiting import until
from tests.support.workers import BLOCK

PROMPT = list(range(3 * BLOCK))
JOB = pb.EngineRequest(prompt=PROMPT, sampling=pb.SamplingParams(max_tokens=1))


async def compute(worker, request, events):
    worker.engine.add(request)
    while not isinstance(await events.get(), Sampled):
        pass
    return request.block_hasher.full_block_hashes(PROMPT, len(PROMPT))


@pytest.fixture
async def holder(start_worker):
    """A decode worker with PROMPT in its cache."""
    worker = await start_worker("decode")
    async with worker.engine.open(JOB, Phase.WHOLE) as opened:
        worker.keys = await compute(worker, *opened)
    return worker


@pytest.fixture
async def asker(start_worker):
    return await start_worker("prefill")


def fetch(asker, peer, keys, hold_id=""):
    fetcher = Fetcher(asker.info, asker.transport, asker.channels, asker.runner.kv_buffers)
    return fetcher.fetch(peer, keys, range(len(keys)), hold_id)


async def test_any_worker_serves_the_blocks_it_has_cached(holder, asker):
    await fetch(asker, holder.peer, holder.keys[1:])
    expected = FakeRunner(3, BLOCK, 1)
    expected.fill([0, 1, 2], PROMPT, 0)
    assert asker.runner.kv[:2].tolist() == expected.kv[1:].tolist()


async def test_a_stalled_peer_has_few_pieces_in_flight_and_holds_up_no_other(start_worker, holder, asker):
    gate, begun = asyncio.Event(), []

    async def stall():
        begun.append(None)
        if len(begun) <= MAX_BATCHES_PER_PEER:
            await gate.wait()

    holder.transport.before_send = stall
    stalled = asyncio.gather(*(fetch(asker, holder.peer, holder.keys) for _ in range(MAX_BATCHES_PER_PEER + 2)))
    await until(
        lambda: len(holder.scheduler.pool._tables) == MAX_BATCHES_PER_PEER + 2 and len(begun) >= MAX_BATCHES_PER_PEER
    )
    await fetch(await start_worker("prefill-2"), holder.peer, holder.keys)
    assert len(begun) == MAX_BATCHES_PER_PEER + 1
    gate.set()
    await stalled


@pytest.mark.parametrize(("carrier", "pieces"), [("tcp", 3), ("ipc", 1)])
async def test_only_a_device_copy_takes_long_turns(holder, asker, carrier, pieces):
    """Over a network, a short transfer would wait for seconds behind such pieces."""
    sending, holder.runner.kv_buffers.max_batch_blocks = holder.transport.sending, 1

    @contextlib.asynccontextmanager
    async def named(*arguments):
        async with sending(*arguments) as transfer:
            yield dataclasses.replace(transfer, transport=carrier)

    holder.transport.sending = named
    await fetch(asker, holder.peer, holder.keys)
    assert holder.transport.sends_begun == pieces


async def test_a_block_that_is_not_there(holder, asker):
    with pytest.raises(TransferError, match="not stored here"):
        await fetch(asker, holder.peer, [holder.keys[0], b"unknown"])


async def test_a_hold_that_ends_during_the_transfer_vouches_for_nothing(holder, asker):
    async with holder.engine.open(JOB, Phase.PREFILL) as (request, events):
        await compute(holder, request, events)

        async def end_hold():
            holder.scheduler.remove(request)

        holder.transport.before_send = end_hold
        with pytest.raises(TransferError, match="hold has ended"):
            await fetch(asker, holder.peer, holder.keys, request.id)
    assert asker.transport.blocks_received == 3


async def test_another_fingerprint_or_transport_is_refused(start_worker, holder, asker):
    with pytest.raises(TransferError, match="weights is 'other', expected 'w'"):
        await fetch(await start_worker("prefill", weights="other"), holder.peer, holder.keys)
    asker.transport.name = "ucx"
    with pytest.raises(TransferError, match="transport is 'ucx', expected 'tcp'"):
        await fetch(asker, holder.peer, holder.keys)


@pytest.mark.parametrize(("pieces", "message"), [([[b"b"]], "other blocks"), ([], "only 0 of 1")])
async def test_a_sender_is_held_to_what_was_asked(asker, pieces, message):
    opened = pb.FetchEvent.Opened(transfer_id=bytes(16), transport_address=asker.transport.address)

    async def lie(request, context):
        await context.write(pb.FetchEvent(opened=opened))
        for keys in pieces:
            await context.write(pb.FetchEvent(batch=pb.FetchEvent.BlockBatch(block_hashes=keys)))

    handler = grpc.unary_stream_rpc_method_handler(lie, response_serializer=pb.FetchEvent.SerializeToString)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("baton.Fetch", {"Fetch": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    with pytest.raises(TransferError, match=message):
        await fetch(asker, pb.Peer(id="liar", address=f"127.0.0.1:{port}"), [b"a"])
    await server.stop(None)


async def test_the_rate_is_of_a_whole_piece_and_leaves_out_the_wait_for_its_blocks(holder, asker, monkeypatch):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr("kv_transfer.fetch.time", SimpleNamespace(monotonic=lambda: clock.now_s))
    pin = holder.engine.block_store.pin

    async def pin_late(*arguments):
        clock.now_s += 100
        return await pin(*arguments)

    async def send_slowly():
        await until(lambda: asker.transport.receives_begun)
        clock.now_s += 6

    holder.engine.block_store.pin, holder.transport.before_send = pin_late, send_slowly
    fetcher = Fetcher(asker.info, asker.transport, asker.channels, asker.runner.kv_buffers)
    await fetcher.fetch(holder.peer, holder.keys, range(3))
    load, size = fetcher.report(), asker.info.block_bytes
    assert load.transfer_s == 6 / len(PROMPT)
    assert load.received == {"tcp": pb.Received(size_bytes=3 * size, bytes_s=size / 2)}
