"""Puts an engine on a gRPC server. Every worker offers every service, whatever its role."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

import grpc

from decode_service.service import DecodeService
from kv_transfer.fetch import Fetcher, FetchService
from kv_transfer.prefix import PrefixFetcher
from kv_transfer.probe import ProbeService
from kv_transfer.transports.base import Transport
from model_engine.engine import Engine
from prefill_service.service import PrefillService
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import Channels, Context, check_identity
from serving_core.telemetry.load_metrics import as_one_engine, by_worker, exposition
from serving_core.telemetry.meters import Meters
from serving_core.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_POLL_S = 0.05
_QUIET_S, _LINGER_S = 1.0, 10.0  # for those who take over to fetch the KV: with no transfer; in all


class WorkerService:
    def __init__(
        self,
        me: pb.WorkerInfo,
        engine: Engine,
        text_model: pb.TextModel,
        fetches: FetchService,
        mixed: Mapping[str, int | None],
    ) -> None:
        """`mixed` has each role's most prompt tokens in a step that also decodes, or None to follow the gap target."""
        self.drain_asked, self.meters = asyncio.Event(), Meters(me.model, me.id)
        self._me, self._engine, self._text_model, self._fetches, self._mixed = me, engine, text_model, fetches, mixed

    async def Describe(self, peer: pb.Peer, context: Context) -> pb.TextModel:
        await check_identity(self._me, peer.id, context)
        return self._text_model

    async def GetLoad(self, peer: pb.Peer, context: Context) -> pb.Load:
        await check_identity(self._me, peer.id, context)
        return self._engine.load()

    async def TakeSteps(self, peer: pb.Peer, context: Context) -> pb.Steps:
        await check_identity(self._me, peer.id, context)
        return pb.Steps(
            steps=[
                pb.Steps.Step(start_s=start_s, seconds=seconds, mix=pb.StepWork(**mix._asdict()))
                for start_s, seconds, mix in self._engine.step_stats.take_steps()
            ]
        )

    async def Change(self, change: pb.ChangeRequest, context: Context) -> pb.WorkerInfo:
        await check_identity(self._me, change.worker_id, context)
        if change.role:
            if change.role not in self._mixed:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"there is no role {change.role!r}")
            self._engine.set_mixed_tokens(self._mixed[change.role])
            self._me.role, self._me.mixed_tokens = change.role, self._engine.limits.mixed_tokens
            self._announce()
        if change.drain:
            self._start_draining()
            self.drain_asked.set()
        return self._me

    def metrics(self) -> bytes:
        reports = [(self._me, load := self._engine.load())]
        gauges = as_one_engine(reports, self.meters.labels, load.preemptions)
        return exposition(self.meters.registry.collect(), gauges, by_worker(reports))

    async def drain(self, drain_s: float, finish_s: float) -> None:
        """Let requests finish for `drain_s`, and for `finish_s` more those that the proxies cannot move elsewhere.

        Only a proxy knows whether another worker can take a stream, so it does the moving. It sends nothing new to a
        draining worker, but the door stays open for a stream that turns out to have nowhere else to go.
        """
        self._start_draining()
        if await _within(drain_s, self._until_idle(0)):
            self._engine.draining = True
            return
        self._me.migrating = True
        self._announce()
        if not await _within(finish_s, self._until_no_streams()):
            log.warning("Giving up %d streams that have not ended within --finish-timeout.", self._count_streams())
        self._engine.draining = True
        quiet_s = _QUIET_S if self._engine.open_requests else 0
        self._engine.dismiss_all()  # a decode worker computes for itself a prompt that is given up here
        await _within(_LINGER_S, self._until_idle(quiet_s))

    async def _until_idle(self, for_s: float) -> None:
        await _until_quiet(lambda: self._engine.open_requests or self._fetches.sending, for_s)

    async def _until_no_streams(self) -> None:
        await _until_quiet(self._count_streams, _QUIET_S)

    def _count_streams(self) -> int:
        return sum(share.streams for share in self._engine.load().shares.values())

    def _start_draining(self) -> None:
        self._me.draining = True
        self._announce()

    def _announce(self) -> None:
        self._me.revision += 1
        self._engine.cache_changed.set()


async def _until_quiet(is_busy: Callable[[], object], for_s: float) -> None:
    quiet_s = 0.0
    while (busy := is_busy()) or quiet_s < for_s:
        quiet_s = 0.0 if busy else quiet_s + _POLL_S
        await asyncio.sleep(_POLL_S)


async def _within(seconds: float, wait: Awaitable[None]) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await wait
    except TimeoutError:
        return False
    return True


def add_services(
    server: grpc.aio.Server,
    me: pb.WorkerInfo,
    engine: Engine,
    text_model: pb.TextModel,
    transport: Transport,
    channels: Channels,
    mixed_tokens: Mapping[str, int | None],
    block_bytes: int,
    tracer: Tracer | None = None,
) -> WorkerService:
    me.max_num_seqs, me.batch_tokens, me.mixed_tokens = (
        engine.limits.max_num_seqs,
        engine.limits.batch_tokens,
        engine.limits.mixed_tokens,
    )
    me.block_bytes = block_bytes
    fetches, fetcher = (
        FetchService(me, engine, transport),
        Fetcher(me, transport, channels, engine.pieces, engine.until_writable),
    )
    engine.transfers = fetcher.report
    prefixes, worker = PrefixFetcher(engine, fetcher), WorkerService(me, engine, text_model, fetches, mixed_tokens)
    telemetry = worker.meters, tracer or Tracer()
    stubs.add_WorkerServicer_to_server(worker, server)
    stubs.add_FetchServicer_to_server(fetches, server)
    stubs.add_PrefillServicer_to_server(PrefillService(me, engine, prefixes, *telemetry), server)
    stubs.add_DecodeServicer_to_server(DecodeService(me, engine, fetcher, prefixes, channels, *telemetry), server)
    stubs.add_ProbeServicer_to_server(ProbeService(me, engine, fetcher, channels), server)
    return worker
