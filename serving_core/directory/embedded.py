"""The directory without Redis: workers send the same reports straight to the one proxy."""

import asyncio
import time

import grpc

from serving_core.directory.mirror import HEARTBEAT_S, Mirror
from serving_core.directory.reporter import DirectoryDown
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.auth import OPEN, ClusterAuth
from serving_core.rpc.channels import Channel, Context, bind_server
from serving_core.rpc.sockets import join_address

SCHEME = "embedded://"


class EmbeddedDirectory:
    """The proxy's end. Workers take its `url` in place of a Redis URL."""

    def __init__(self, auth: ClusterAuth = OPEN) -> None:
        self._server, port = bind_server("127.0.0.1", 0, auth, SCHEME)
        self.url = SCHEME + join_address("127.0.0.1", port)

    async def follow(self, mirror: Mirror) -> None:
        stubs.add_DirectoryServicer_to_server(_DirectoryService(mirror), self._server)
        await self._server.start()
        await asyncio.Event().wait()

    async def lead(self, proxy_id: str) -> bool:
        return True  # there is no other proxy

    async def close(self) -> None:
        await self._server.stop(None)


class _DirectoryService:
    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    async def Publish(self, report: pb.Report, context: Context) -> pb.Receipt:
        return pb.Receipt(in_sequence=self._mirror.apply(report, time.monotonic()))


class EmbeddedPublisher:
    """A worker's end."""

    def __init__(self, url: str, auth: ClusterAuth = OPEN) -> None:
        self._channel = Channel(SCHEME, url.removeprefix(SCHEME), auth)
        self._stub = stubs.DirectoryStub(self._channel)

    async def publish(self, report: pb.Report) -> bool:
        try:
            return (await self._stub.Publish(report, timeout=3 * HEARTBEAT_S)).in_sequence
        except grpc.aio.AioRpcError as error:
            raise DirectoryDown(error.details()) from error

    async def close(self) -> None:
        await self._channel.close()
