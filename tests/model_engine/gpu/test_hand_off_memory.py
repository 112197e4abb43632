"""A device's blocks cross between two processes. On a GPU that is CUDA IPC and pinned memory."""

import asyncio
import contextlib
import ctypes
import random

import pytest
import torch

from kv_transfer.transports.base import TransferError
from serving_core.rpc import baton_pb2 as pb
from tests.support.transport_driver import started_peer
from tests.support.transport_pool_peer import BLOCKS, make_pool, open_on_device
from tests.support.waiting import until

pytestmark = pytest.mark.slow
gpu = pytest.mark.gpu


@contextlib.asynccontextmanager
async def pair(name):
    transport = await open_on_device(name)
    try:
        async with started_peer(transport, "tests.support.transport_pool_peer") as peer:
            yield transport, peer
    finally:
        await transport.close()


@pytest.mark.parametrize(
    ("name", "carrier", "peer_env"),
    [
        pytest.param("auto", "ipc", {}, marks=pytest.mark.on_any_device),
        pytest.param("ipc", "ipc", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, marks=gpu),
        pytest.param("tcp", "tcp", {}, marks=gpu),
        pytest.param("auto", None, {"CUDA_VISIBLE_DEVICES": "1,0"}, marks=gpu(count=2)),
    ],
    ids=["auto", "expandable segments", "pinned memory", "two GPUs"],
)
async def test_a_pool_crosses_whole(name, carrier, peer_env, monkeypatch):
    source, target = make_pool(filled=True), make_pool(filled=False)
    carrier = carrier or ("ipc" if torch.cuda.can_device_access_peer(0, 1) else "tcp")
    for variable, value in peer_env.items():
        monkeypatch.setenv(variable, value)
    order = random.Random(0).sample(range(BLOCKS), BLOCKS)
    async with pair(name) as (transport, peer):
        transfer_id = await peer.open("sending", [order[:1], order[1:]])
        async with transport.receiving(transfer_id, peer.address) as receive:
            await receive(target.of([0]))
            await receive(target.of(range(1, BLOCKS)))
        assert await peer.hear(transfer_id) != "failed"
    assert receive.transport == carrier
    assert torch.equal(target.cache.data, source.cache.data[:, :, order])


def is_mapped(address):
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    driver = ctypes.CDLL("libcuda.so.1")
    return driver.cuMemGetAddressRange_v2(ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)) == 0


@gpu
async def test_a_peer_killed_in_mid_transfer_fails_it_and_its_gpu_memory_is_let_go(monkeypatch):
    """The driver frees a dead process's memory once nobody has it mapped."""
    target = make_pool(filled=False)
    async with pair("ipc") as (transport, peer):
        mappings = transport.transports["ipc"].mappings
        sender = pb.IpcAddress.FromString(pb.RankAddress.FromString(peer.address).transports["ipc"])
        batch = target.of(range(BLOCKS))
        scatter = type(batch).scatter

        async def scatter_from_the_dead(part, staging):
            with contextlib.suppress(ProcessLookupError):
                peer.process.kill()
            await asyncio.shield(peer.process.wait())
            await scatter(part, staging)

        monkeypatch.setattr(type(batch), "scatter", scatter_from_the_dead)
        async with transport.receiving(await peer.open("sending", [list(range(BLOCKS))]), peer.address) as receive:
            async with mappings.of(sender) as staging:
                address = staging.data.data_ptr()
            with pytest.raises(TransferError):
                await receive(batch)
            assert is_mapped(address)
        await until(lambda: not mappings.keepers)
        assert not is_mapped(address)
    torch.cuda.synchronize()  # which raises if reading the dead peer's memory harmed this process
