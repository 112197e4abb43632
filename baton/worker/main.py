"""The life of a worker process."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import sys
import threading
from typing import TYPE_CHECKING

from baton.credentials import check_own_key, read_cluster_auth
from baton.hardware import cpu as machine
from baton.hardware.host_memory import spare_bytes
from baton.launch.process import on_stop_signals
from baton.settings import ClusterSettings, EngineSettings, Role, WorkerSettings
from baton.worker.advertising import advertised_host_of
from baton.worker.health_server import WorkerHttp
from baton.worker.ranks.rank_info import bind_devices, init_rank
from kv_transfer.offload import run_offload_ops
from kv_transfer.remote_rank import RemoteRank
from kv_transfer.resharding import LocalRank, RankTransfers, ReshardingTransport
from kv_transfer.transports.base import Transport
from kv_transfer.transports.factory import open_transport
from kv_transfer.transports.nccl.device_lock import DeviceLock
from model_engine.loading.download import locate
from serving_core.directory import embedded
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.release import check_label
from serving_core.directory.release_check import ReleaseCheck
from serving_core.directory.reporter import Publisher, Reporter
from serving_core.logits.grammar import WORKER_STACK_BYTES
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import is_loopback
from serving_core.rpc.channels import Channels, bind_server
from serving_core.rpc.sockets import dialled_host, join_address
from serving_core.telemetry.tracing import Tracer

if TYPE_CHECKING:  # they import torch
    from baton.worker.build_engine import WorkerParts
    from baton.worker.grpc_services import WorkerService
    from baton.worker.ranks.rendezvous import RankGroup

log = logging.getLogger(__name__)

_GRACE_S = 1.0  # for calls still under way after the drain
_GPU_SWITCH_INTERVAL_S = 0.0005  # by default a busy event loop keeps the GIL for 5 ms, which is a whole decode step


async def serve(
    model: str, role: Role, place: WorkerSettings, settings: EngineSettings, cluster: ClusterSettings, tracer: Tracer
) -> None:
    """Serve until drained. Whatever can be checked quickly comes before the model is loaded."""
    seat = init_rank(model, role, place, settings, cluster)
    if seat.shard.rank:
        from baton.worker.ranks import follower

        await follower.serve(model, role, place, settings, read_cluster_auth(cluster, serves=False), seat)
        return
    threading.stack_size(WORKER_STACK_BYTES)
    auth, worker_id = read_cluster_auth(cluster, serves=True), f"{role}-{secrets.token_hex(6)}"
    auth.check_exposure(place.host)
    advertised_host = advertised_host_of(place)
    if settings.release:
        check_label(settings.release)
    server, port = bind_server(place.host, place.port, auth, worker_id, advertised_host)
    has_redis = not place.redis.startswith(embedded.SCHEME)
    publisher: Publisher = RedisDirectory(place.redis) if has_redis else embedded.EmbeddedPublisher(place.redis, auth)
    http = _open_http(place)
    settings, threads = bind_devices(seat, place, settings)
    on_gpu = settings.device == "cuda"
    folder = locate(model, config_alone=settings.load_format == "dummy", with_code=settings.trust_remote_code)
    spare = spare_bytes(folder, settings, place.workers_on_host, machine.available_bytes(), seat)

    async with contextlib.AsyncExitStack() as stack:
        device_lock = DeviceLock(with_steps=settings.transport == "nccl" and seat.shard.parallel_config.ranks > 1)
        transport = await open_transport(
            settings.transport, place.host, advertised_host, on_gpu=on_gpu, device_lock=device_lock
        )
        stack.push_async_callback(transport.close)
        log.info("Loading %s", model)
        gc.disable()  # collecting would be a fifth of these imports' time
        from baton.worker.build_engine import build_engine
        from baton.worker.grpc_services import add_services
        from baton.worker.ranks.rendezvous import rendezvous, say_goodbye
        from baton.worker.transfers import less_staging, share_addresses
        from baton.worker.worker_info import make_worker_info

        gc.freeze()
        gc.enable()

        company = rendezvous(seat, place.host, dialled_host(place.host, advertised_host), auth, on_gpu=on_gpu)
        sized = less_staging(settings, transport.gpu_bytes)
        parts = build_engine(folder, role, sized, threads, spare, company, device_lock.step)
        addresses = share_addresses(company.group, transport.address, device_lock, role)
        resharding = await _join_ranks(company, parts, transport, addresses)
        parts.calibrate()
        company.serving.set()
        machine.settle_memory()
        if on_gpu:
            sys.setswitchinterval(_GPU_SWITCH_INTERVAL_S)
        me = make_worker_info(
            parts,
            worker_id=worker_id,
            role=role,
            address=join_address(advertised_host, port),
            model=model,
            threads=threads,
            transport=transport,
            auth=auth,
        )

        channels = Channels(auth)
        stack.push_async_callback(channels.close)
        worker = add_services(
            server,
            me,
            parts.engine,
            parts.text_model,
            transport=resharding,
            batches=resharding,
            channels=channels,
            mixed_tokens=parts.mixed_tokens,
            tracer=tracer,
        )
        hurry = on_stop_signals(worker.drain_asked.set)
        await server.start()
        stepping = asyncio.create_task(parts.engine.run())
        stack.callback(stepping.cancel)
        stack.push_async_callback(server.stop, _GRACE_S)
        reporter = Reporter(me, worker, publisher)
        standing = ReleaseCheck(me, place.redis, auth) if has_redis else None
        if http:
            http.tell_of(lambda: _state(me, parts.engine.stalled, reporter, standing), worker.metrics)
        log.info("%s is ready at %s: %s", me.id, me.address, describe(me))
        stepping.add_done_callback(_leave_if_hung)
        async with asyncio.TaskGroup() as tasks:  # on the way out: drain, sign off, and only then stop
            chores = [tasks.create_task(reporter.run())]
            if standing:
                chores.append(tasks.create_task(standing.run()))
            if parts.loaded.tier:
                chores.append(
                    tasks.create_task(run_offload_ops(parts.engine.block_store, resharding.offload, _leave_tier))
                )
            drained = tasks.create_task(_drain_when_asked(worker, settings))
            hurried = tasks.create_task(hurry.wait())
            await asyncio.wait([stepping, drained, hurried], return_when=asyncio.FIRST_COMPLETED)
            if stepping.done():
                stepping.result()
            if hurry.is_set():
                log.warning("Stopping at once, after a second Ctrl-C.")
            for task in [*chores, drained, hurried]:
                task.cancel()
        say_goodbye(company)


async def _drain_when_asked(worker: "WorkerService", settings: EngineSettings) -> None:
    await worker.drain_asked.wait()
    log.info(
        "Draining. Requests move to other workers after %g s, and those that cannot get %g s more.",
        settings.drain_timeout,
        settings.finish_timeout,
    )
    await worker.drain(settings.drain_timeout, settings.finish_timeout)


async def _join_ranks(
    company: "RankGroup", parts: "WorkerParts", own: Transport, addresses: list[bytes]
) -> ReshardingTransport:
    ranks: list[RankTransfers] = [LocalRank(own, parts.runner.kv_buffers, parts.loaded.tier)]
    ranks += [RemoteRank(*await asyncio.open_connection(sock=line.orders)) for line in company.lines]
    shape = parts.config.whole_shape
    tp = company.group.shard.parallel_config.tp
    spread = pb.RankLayout(addresses=addresses, tp=tp, layers=shape.layers, kv_heads=shape.kv_heads)
    return ReshardingTransport(own.name, ranks, spread, parts.blocks_per_batch)


def _open_http(place: WorkerSettings) -> WorkerHttp | None:
    if place.metrics_port is None:
        return None
    if place.admin_key is not None:
        check_own_key(place.admin_key, "--admin-key")
    elif not is_loopback(place.host):
        log.warning("Anyone who can reach --metrics-port may read this worker's metrics. Set --admin-key.")
    http = WorkerHttp(place.host, place.metrics_port, place.admin_key)
    log.info("Metrics are at http://%s/metrics", join_address(place.host, http.port))
    return http


def _state(me: pb.WorkerInfo, stalled: bool, reporter: Reporter, standing: ReleaseCheck | None) -> str:
    if me.draining or stalled:
        return "draining" if me.draining else "stalled"
    if not reporter.registered or (standing and not standing.known):
        return "waiting for Redis"
    return f"mismatched: {standing.mismatch}" if standing and standing.mismatch else "ready"


def _leave_if_hung(stepping: asyncio.Task[None]) -> None:
    from model_engine.engine import StepHung

    if not stepping.cancelled() and isinstance(stepping.exception(), StepHung):
        log.error("A step has hung for over a minute. Exiting, so that this worker can be started afresh.")
        os._exit(1)  # an orderly exit would wait for the step's thread


def _leave_tier() -> None:
    log.error("Offloaded KV has not been read or written for a minute. Exiting. Check --kv-offload-dir.")
    os._exit(1)


def describe(worker: pb.WorkerInfo) -> str:
    threads = f" with {worker.threads} thread{'s' * (worker.threads > 1)}" if worker.device == "cpu" else ""
    ranks = f" a rank, TP {worker.tp} and PP {worker.pp}" if worker.tp * worker.pp > 1 else ""
    choices = f" ({worker.transport_reason})" if worker.transport_reason else ""
    weights = "with RANDOM WEIGHTS (--load-format dummy: every answer is noise), " if worker.random_weights else ""
    return (
        f"{weights}on {worker.device}{threads}{ranks}, transport {worker.transport}{choices}, "
        f"KV for {worker.blocks_total * worker.block_size:,} tokens, kernels {worker.kernels}: {worker.kernels_reason}"
    )
