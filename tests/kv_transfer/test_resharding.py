"""Ranks in this process, each with its own pool and TCP transport."""

import asyncio
import contextlib
import socket

import numpy as np
import pytest

from kv_transfer.host_buffers import HostBuffers
from kv_transfer.remote_rank import RemoteRank, serve_commands
from kv_transfer.resharding import LocalRank, ReshardingTransport
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.tcp import TcpTransport
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.sharding import ParallelConfig, Shard

WHOLE = np.random.default_rng(0).integers(1, 256, (4, 5, 2, 2, 6), np.uint8)  # 4 blocks, 5 layers, 2 KV heads
CONFIGS = [
    ParallelConfig(),
    ParallelConfig(2),
    ParallelConfig(4),
    ParallelConfig(1, 2),
    ParallelConfig(1, 3),
    ParallelConfig(2, 2),
]


def shard_of(config, rank):
    kv_slice = Shard(config, rank).kv_slice(5, 2)
    return WHOLE[:, kv_slice.layers][:, :, :, kv_slice.heads].copy()


@contextlib.asynccontextmanager
async def worker(config, *, filled):
    pools, ranks, transports, tasks = [], [], [], []
    for rank in range(config.ranks):
        pools.append(pool := shard_of(config, rank) * np.uint8(filled))
        transports.append(TcpTransport("127.0.0.1", "127.0.0.1"))
        ranks.append(
            LocalRank(transports[-1], HostBuffers(lambda block, pool=pool: pool[block].reshape(-1).data, pool))
        )
        if rank:
            ours, theirs = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
            tasks.append((asyncio.create_task(serve_commands(ranks[-1], *theirs)), ours[1]))
            ranks[-1] = RemoteRank(*ours)
    layout = pb.RankLayout(addresses=[each.address for each in transports], tp=config.tp, layers=5, kv_heads=2)
    yield ReshardingTransport("tcp", ranks, layout, 9), pools
    for task, writer in tasks:
        writer.close()
        await task
    for transport in transports:
        assert not transport.listener.expected
        await transport.close()


@pytest.mark.parametrize("target", CONFIGS, ids=str)
async def test_each_rank_gets_exactly_its_part_from_any_layout(target):
    for source in CONFIGS:
        async with (
            worker(source, filled=True) as (sender, _),
            worker(target, filled=False) as (receiver, pools),
            sender.sending(b"t", receiver.address) as send,
            receiver.receiving(b"t", sender.address) as receive,
        ):
            await asyncio.gather(send([0, 1]), receive([3, 0]))
            await asyncio.gather(send([2]), receive([1]))
        for rank, pool in enumerate(pools):
            assert (pool[[3, 0, 1]] == shard_of(target, rank)[:3]).all() and not pool[2].any()


async def test_after_a_cancelled_receive_no_rank_writes_and_a_sender_that_leaves_is_an_error():
    async with (
        worker(ParallelConfig(2), filled=True) as (sender, _),
        worker(ParallelConfig(2), filled=False) as (receiver, pools),
    ):
        async with sender.sending(b"a", receiver.address) as send, receiver.receiving(b"a", sender.address) as receive:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(receive([0]), 0.05)
            with contextlib.suppress(TransferError):
                await send([0])

        async with contextlib.AsyncExitStack() as stack:
            async with sender.sending(b"b", receiver.address) as send:
                receive = await stack.enter_async_context(receiver.receiving(b"b", sender.address))
                await asyncio.gather(send([1]), receive([1]))
            with pytest.raises(TransferError, match="closed the connection"):
                await receive([2])
        assert not any(pool[0].any() for pool in pools)


def test_a_degree_that_does_not_divide_is_refused_with_those_that_do():
    with pytest.raises(SetupError, match=r"These degrees do: 1, 3, 9\."):
        ParallelConfig(2).check(30, 9, 3)
    with pytest.raises(SetupError, match="Use 1 to 30"):
        ParallelConfig(1, 31).check(30, 9, 3)
