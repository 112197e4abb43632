"""Puts an engine on a gRPC server. Every worker offers every service, whatever its role."""

import grpc

from decode_service.service import DecodeService
from kv_transfer.fetch import Fetcher, FetchService
from kv_transfer.transport import Transport
from model_engine.engine import Engine
from prefill_service.service import PrefillService
from serving_core.messages import baton_pb2 as pb
from serving_core.messages import baton_pb2_grpc as stubs
from serving_core.messages.rpc import Channels, Context, check_identity


class _WorkerService:
    def __init__(self, me: pb.WorkerInfo, engine: Engine, text_model: pb.TextModel) -> None:
        self._me, self._engine, self._text_model = me, engine, text_model

    async def Describe(self, peer: pb.Peer, context: Context) -> pb.TextModel:
        await check_identity(self._me, peer.id, context)
        return self._text_model

    async def GetLoad(self, peer: pb.Peer, context: Context) -> pb.Load:
        await check_identity(self._me, peer.id, context)
        return self._engine.load()


def add_services(
    server: grpc.aio.Server,
    me: pb.WorkerInfo,
    engine: Engine,
    text_model: pb.TextModel,
    transport: Transport,
    channels: Channels,
) -> None:
    stubs.add_WorkerServicer_to_server(_WorkerService(me, engine, text_model), server)
    stubs.add_FetchServicer_to_server(FetchService(me, engine, transport), server)
    stubs.add_PrefillServicer_to_server(PrefillService(me, engine), server)
    fetcher = Fetcher(me, transport, channels, engine.pieces)
    stubs.add_DecodeServicer_to_server(DecodeService(me, engine, fetcher, channels), server)
