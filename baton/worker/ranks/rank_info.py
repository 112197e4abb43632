"""Which rank this process is, and its share of the machine. Rank 0 starts the others, unless `torchrun` has."""

import dataclasses
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from baton.hardware import cpu as machine
from baton.hardware.gpu_locks import claim_gpu
from baton.hardware.gpus import count_elsewhere, count_here, settle_device
from baton.launch.supervisor import ERROR_PREFIX, tethered
from baton.settings import ClusterSettings, EngineSettings, Role, WorkerSettings, as_flags
from serving_core.errors import SetupError
from serving_core.rpc.sockets import listen
from serving_core.sharding import ParallelConfig, Shard

log = logging.getLogger(__name__)

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_SPAWNED = "_BATON_SPAWNED"


@dataclass(frozen=True)
class RankInfo:
    shard: Shard = Shard()
    local_rank: int = 0
    local_ranks: int = 1  # on this machine
    store: tuple[str, int] = ("", 0)
    listener: socket.socket | None = None  # where this rank is to serve the store
    spawned: bool = False  # by rank 0, which then speaks for it


def init_rank(
    model: str, role: Role, place: WorkerSettings, engine: EngineSettings, cluster: ClusterSettings
) -> RankInfo:
    degree = ParallelConfig(place.tp, place.pp)
    if degree.ranks == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        return RankInfo()
    if "RANK" in os.environ:
        return _given_seat(degree)
    listener = listen("127.0.0.1", 0)
    shown = dataclasses.asdict(place) | dataclasses.asdict(engine) | {"redis": None, "admin_key": None}
    command = tethered([sys.executable, "-P", "-m", "baton", role, *as_flags(shown), "--", model])
    env = os.environ | {"BATON_REDIS": place.redis, "BATON_CLUSTER_SECRET": cluster.cluster_secret or "", _SPAWNED: "1"}
    for rank in range(1, degree.ranks):
        numbers = rank, degree.ranks, rank, degree.ranks, listener.getsockname()[1]
        own = dict(zip(_NUMBERS, map(str, numbers), strict=True)) | {"MASTER_ADDR": "127.0.0.1"}
        child = subprocess.Popen(command, env=env | own, stdin=subprocess.DEVNULL)
        threading.Thread(target=_outlive, args=(child, rank), daemon=True).start()
    return RankInfo(Shard(degree), 0, degree.ranks, listener.getsockname(), listener)


def bind_devices(seat: RankInfo, place: WorkerSettings, settings: EngineSettings) -> tuple[EngineSettings, int]:
    """Take this rank's cores and GPU. Returns the settings with "cpu" or "cuda" as their device, and its threads."""
    shared = machine.parse_cores(place.cores) if place.cores else machine.usable_cores()
    machine.pin(cores := machine.share_out(shared, seat.local_ranks)[seat.local_rank])
    fair = max(1, machine.default_threads(shared) // seat.local_ranks)
    threads = settings.threads or min(fair, machine.default_threads(cores))
    if place.gpu_locks and settings.device != "cpu":
        _show_first(claimed := claim_gpu(place.gpu_locks), 0)
        log.info("Claimed %s", claimed[0])
    elif seat.local_ranks > 1 and (gpus := settle_device(settings, count_elsewhere)[1]):
        if len(gpus) < seat.local_ranks:
            raise SetupError(
                f"Each of the {seat.local_ranks} ranks here needs a GPU of its own, and there are {len(gpus)}."
            )
        _show_first(gpus, seat.local_rank)
    return settle_device(settings, count_here)[0], threads


def give_up(cause: str) -> NoReturn:
    """From any thread. An orderly exit would wait for a step that can never end."""
    print(ERROR_PREFIX + " ".join(cause.splitlines()), file=sys.stderr, flush=True)
    os._exit(1)


def _given_seat(degree: ParallelConfig) -> RankInfo:
    try:
        rank, ranks, local_rank, local_ranks, port = (int(os.environ[name]) for name in _NUMBERS)
        host = os.environ["MASTER_ADDR"]
    except (KeyError, ValueError):
        raise SetupError(
            f"RANK is set, so {', '.join(_NUMBERS[1:])} and MASTER_ADDR must be, as by torchrun."
        ) from None
    if ranks != degree.ranks:
        raise SetupError(f"{ranks} ranks were started, but --tp {degree.tp} times --pp {degree.pp} is {degree.ranks}.")
    serves = rank == 0 and ranks > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = listen(host, port, "MASTER_PORT") if serves else None
    return RankInfo(Shard(degree, rank), local_rank, local_ranks, (host, port), listener, _SPAWNED in os.environ)


def _show_first(gpus: Sequence[str], index: int) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join([*gpus[index:], *gpus[:index]])


def _outlive(child: subprocess.Popen[bytes], rank: int) -> None:
    """For a death before the ranks have met. Afterwards the heartbeat tells of it sooner, and with its cause."""
    status = child.wait()
    threading.Event().wait(1)
    give_up(f"Rank {rank} ended with status {status}, so its worker ends too.")
