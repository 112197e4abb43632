"""The life of a rank other than 0: it runs the steps and the transfers that it is told to."""

import asyncio
import os
from concurrent.futures import Future, ThreadPoolExecutor

from baton.hardware import cpu as machine
from baton.hardware.host_memory import spare_bytes
from baton.launch.process import on_stop_signals
from baton.settings import EngineSettings, Role, WorkerSettings
from baton.worker.ranks.rank_info import RankInfo, bind_devices, give_up
from kv_transfer.remote_rank import serve_commands
from kv_transfer.resharding import LocalRank
from kv_transfer.transports.factory import open_transport
from kv_transfer.transports.nccl.device_lock import DeviceLock
from model_engine.loading.download import locate
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.framing import read_framed
from serving_core.rpc.sockets import dialled_host, reachable_host


async def serve(
    model: str, role: Role, place: WorkerSettings, settings: EngineSettings, auth: ClusterAuth, seat: RankInfo
) -> None:
    auth.check_exposure(place.host)
    address = place.advertise_host or reachable_host(place.host, place.redis)
    settings, threads = bind_devices(seat, place, settings)
    from baton.worker.build_engine import load_shard, resolve_config
    from baton.worker.ranks.rendezvous import ask_to_drain, rendezvous, report_failure
    from baton.worker.transfers import less_staging, share_addresses
    from model_engine.runners.distributed import follow

    on_gpu = settings.device == "cuda"
    company = rendezvous(seat, place.host, dialled_host(place.host, address), auth, on_gpu=on_gpu)
    on_stop_signals(lambda: ask_to_drain(company))
    try:
        folder = locate(model, config_alone=settings.load_format == "dummy", with_code=settings.trust_remote_code)
        spare = spare_bytes(folder, settings, place.workers_on_host, machine.available_bytes(), seat)
        device_lock = DeviceLock(with_steps=settings.transport == "nccl")
        transport = await open_transport(
            settings.transport, place.host, address, on_gpu=on_gpu, device_lock=device_lock
        )
        settings = less_staging(settings, transport.gpu_bytes)
        loaded = load_shard(resolve_config(folder, role, settings, threads, company.group), threads, spare)
        share_addresses(company.group, transport.address, device_lock, role)
    except SetupError as error:
        report_failure(company, str(error))
        if seat.spawned:
            os._exit(1)
        raise
    machine.settle_memory()

    def check(step: Future[None]) -> None:
        if error := step.exception():
            report_failure(company, cause := f"A step failed on rank {seat.shard.rank}: {error!r}")
            give_up(cause)

    (line,), stepping = company.lines, ThreadPoolExecutor(1, "steps")
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(
            serve_commands(
                LocalRank(transport, loaded.runner.kv_buffers, loaded.tier),
                *await asyncio.open_connection(sock=line.orders),
            )
        )
        plans, _writer = await asyncio.open_connection(sock=line.steps)  # which would close the socket if let go
        while plan := await read_framed(plans, pb.StepPlan):
            stepping.submit(follow, loaded.runner, plan, device_lock).add_done_callback(check)
        await asyncio.Event().wait()  # rank 0 has gone, and the heartbeat ends this process
