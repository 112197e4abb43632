"""A transport peer that sends blocks of a pool on the tests' device. It is told each batch's blocks for its size."""

import sys

import torch
import uvloop

from tests.support.devices import DEVICE, GPUS  # isort: skip

from kv_transfer.transports.factory import open_all, open_transport
from model_engine.kv_cache.gpu import GpuKVCache
from model_engine.kv_cache.gpu_buffers import GpuBuffers
from model_engine.kv_cache.spec import BlockShape
from tests.support.ragged import triton
from tests.support.transport_peer import serve

HOST = "127.0.0.1"
# On a GPU the blocks are Llama-3-8B's, and more than ipc's staging holds.
SHAPE = BlockShape(32, 8, 128, 16, torch.float16) if GPUS else BlockShape(2, 2, 16, 16, torch.float16)
BLOCKS = 300 if GPUS else 6


def make_pool(*, filled):
    """A filled pool has the same numbers in every process."""
    cache = GpuKVCache(SHAPE, BLOCKS, DEVICE)
    buffers = GpuBuffers(cache, triton(torch.float16))
    if filled:
        cache.data.uniform_(1, 2, generator=torch.Generator(DEVICE).manual_seed(0))
    if GPUS:
        torch.cuda.synchronize()
    return buffers


async def open_on_device(name):
    if name == "auto":
        return await open_all(HOST, HOST, on_gpu=bool(GPUS))
    return await open_transport(name, HOST, HOST, on_gpu=bool(GPUS))


async def main():
    pool = make_pool(filled=True)
    pool.warm_up()

    async def send(move, verb, transfer_id, batch, blocks):
        await move(pool.of(blocks))
        return b""

    await serve(await open_on_device(sys.argv[1]), send)


if __name__ == "__main__":
    uvloop.run(main())
