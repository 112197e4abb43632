"""How a transfer reads and writes the blocks of a pool on the device."""

import pytest
import torch

from kv_transfer.transports.base import TransferError
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.gpu_buffers import GpuBuffers
from model_engine.kv_cache.spec import BlockShape
from tests.support.devices import DEVICE, GPUS

pytestmark = pytest.mark.on_any_device


@pytest.fixture
def pools():
    shape, kernels = BlockShape(2, 2, 8, 4, torch.bfloat16), ReferenceKernels(DEVICE)
    source, target = (GpuBuffers(GpuKVCache(shape, 6, DEVICE), kernels) for _ in range(2))
    source.cache.data.normal_()
    if GPUS:
        torch.cuda.synchronize()
    return source, target


async def test_blocks_cross_through_the_host_or_in_staging_with_a_trailer(pools):
    source, target = pools
    async with target.of([0, 5]).writing() as (buffer,):
        buffer[:] = (await source.of([3, 1]).read())[0]
    staging, packed = target.of([2]).empty_staging(), await source.of([4]).pack(b"trailer!")
    staging[:] = packed
    if GPUS:
        torch.cuda.synchronize()
    await target.of([2]).unpack(staging, b"trailer!")
    assert torch.equal(target.cache.data[:, :, [0, 5, 2]], source.cache.data[:, :, [3, 1, 4]])
    assert not target.cache.data[:, :, [1, 3, 4]].any()
    with pytest.raises(TransferError, match="came short"):
        await target.of([2]).unpack(staging, b"not this")


async def test_a_receive_that_fails_writes_no_block(pools):
    with pytest.raises(TimeoutError):
        async with pools[1].of([0]).writing() as (buffer,):
            buffer[:] = b"\1" * len(buffer)
            raise TimeoutError
    assert not pools[1].cache.data.any()


async def test_no_memory_for_staging_fails_only_the_transfer(pools, monkeypatch):
    def full(size_bytes):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(pools[0], "on_device", full)
    with pytest.raises(TransferError, match="--gpu-memory-fraction"):
        await pools[0].of([0]).read()
