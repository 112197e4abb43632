"""gRPC plumbing that every process shares: channels, servers, and the check that opens each call."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from serving_core import fingerprint
from serving_core.errors import InvalidRequest, QueueFull, SetupError
from serving_core.messages import baton_pb2 as pb
from serving_core.sockets import join_address, listen

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_MAX_MESSAGE_BYTES = 256 << 20  # a tokenizer, or a snapshot of a large cache
_PING_MS = 5000  # a frozen peer fails its calls within two of these
_SHARED = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLIENT = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER = [("grpc.so_reuseport", 0), ("grpc.http2.max_ping_strikes", 0)]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_SHARED + _CLIENT)


def bind_server(host: str, port: int) -> tuple[grpc.aio.Server, int]:
    """A server that is not yet started, and its port."""
    listen(host, port).close()  # gRPC's own error does not say what is wrong
    server = grpc.aio.server(options=_SHARED + _SERVER)
    try:
        return server, server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise SetupError(f"Cannot listen on {join_address(host, port)}. Check --host and --port.") from None


class Channels:
    """One channel for each peer process. Restarts would pile them up, so the least recently used are let go."""

    _KEPT = 512

    def __init__(self) -> None:
        self._channels: dict[str, grpc.aio.Channel] = {}  # by worker id, least recently used first

    def to(self, worker_id: str, address: str) -> grpc.aio.Channel:
        channel = self._channels.pop(worker_id) if worker_id in self._channels else open_channel(address)
        self._channels[worker_id] = channel
        if len(self._channels) > self._KEPT:
            del self._channels[next(iter(self._channels))]  # calls under way keep it open until they end
        return channel

    async def close(self) -> None:
        while self._channels:
            await self._channels.popitem()[1].close()


def pairing_with(worker_id: str, ours: pb.WorkerInfo) -> pb.Pairing:
    return pb.Pairing(worker_id=worker_id, fingerprint=ours.fingerprint)


async def check_identity(me: pb.WorkerInfo, worker_id: str, context: Context) -> None:
    if worker_id != me.id:
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"this is {me.id}, not {worker_id}")


@contextlib.asynccontextmanager
async def paired_call(me: pb.WorkerInfo, pairing: pb.Pairing, context: Context) -> AsyncIterator[None]:
    """Refuse a call that is meant for another process or model, and give the core's errors their status codes."""
    await check_identity(me, pairing.worker_id, context)
    if difference := fingerprint.mismatch(me.fingerprint, pairing.fingerprint):
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, f"{me.id} refuses the fingerprint: {difference}")
    try:
        yield
    except InvalidRequest as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except QueueFull as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
