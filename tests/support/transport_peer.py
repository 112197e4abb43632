"""The far end of the transport tests: a process that obeys JSON lines, and answers each with one."""

import asyncio
import hashlib
import json
import sys

import uvloop

from kv_transfer.host_buffers import HostBatch
from kv_transfer.transports.base import TransferError
from kv_transfer.transports.factory import open_all, open_transport
from tests.support.transport_driver import payload


async def open_named(name):
    """`auto` is as on a GPU, but with shared memory for CUDA IPC."""
    if name == "auto":
        return await open_all("127.0.0.1", "127.0.0.1", on_gpu=False)
    return await open_transport(name, "127.0.0.1", "127.0.0.1")


def say(*words):
    print(json.dumps(words), flush=True)


async def move_bytes(move, verb, transfer_id, batch, size):
    buffer = bytearray(payload(transfer_id, batch, size) if verb == "sending" else size)
    await move(HostBatch([memoryview(buffer)]))
    return buffer


async def obey(transport, move_batch, verb, name, peer, sizes, batch_gate):
    transfer_id, digest = bytes.fromhex(name), hashlib.sha256()
    try:
        async with getattr(transport, verb)(transfer_id, bytes.fromhex(peer)) as move:
            say(name, "open")
            for batch, size in enumerate(sizes):
                await batch_gate.acquire()
                digest.update(await move_batch(move, verb, transfer_id, batch, size))
        say(name, digest.hexdigest())
    except TransferError:
        say(name, "failed")


async def serve(transport, move_batch):
    gates, tasks = {}, []
    say("address", transport.address.hex())
    while line := await asyncio.to_thread(sys.stdin.readline):
        verb, name, *rest = json.loads(line)
        if verb == "allow":
            gates[name].release()
        else:
            gates[name] = asyncio.Semaphore(0)
            tasks.append(asyncio.create_task(obey(transport, move_batch, verb, name, *rest, gates[name])))
    await transport.close()


async def main():
    await serve(await open_named(sys.argv[1]), move_bytes)


if __name__ == "__main__":
    uvloop.run(main())
