"""Connects a worker's ranks, and ends them all when one ends.

Rank 0 has three sockets to each other rank: for its heartbeat, for steps, and for orders about transfers.
"""

import contextlib
import hmac
import itertools
import logging
import os
import signal
import socket
import threading
import time
from dataclasses import dataclass, field
from datetime import timedelta

from torch import distributed

from baton.worker.ranks.rank_info import RankInfo, give_up
from model_engine.distributed import ALONE, PATIENCE, Group
from serving_core.errors import SetupError
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.sockets import listen

log = logging.getLogger(__name__)

_BEAT_S, _MISSED_BEATS = 1.0, 6
_HELLO_S, _HELLO_BYTES = 5.0, 64
_MEETING = timedelta(minutes=10)  # for all ranks to have been started
_BEAT, _DRAIN = b"\0", b"\1"
_CUT_OFF_MS = 30_000  # without an acknowledgement from rank 0's machine


@dataclass(frozen=True)
class RankSockets:
    heartbeat: socket.socket
    steps: socket.socket
    orders: socket.socket


@dataclass(frozen=True)
class RankGroup:
    group: Group = ALONE
    lines: list[RankSockets] = field(default_factory=list)  # rank 0's to ranks 1 and up; another rank's one to rank 0
    serving: threading.Event = field(default_factory=threading.Event)  # before that, a rank may be too busy to beat


def rendezvous(seat: RankInfo, host: str, own_address: str, auth: ClusterAuth, *, on_gpu: bool) -> RankGroup:
    if seat.shard.parallel_config.ranks == 1:
        return RankGroup()
    if seat.local_ranks == seat.shard.parallel_config.ranks:
        host = own_address = "127.0.0.1"
    serving, fd = threading.Event(), seat.listener.detach() if seat.listener else None
    try:
        whole = distributed.TCPStore(*seat.store, None, fd is not None, _MEETING, False, master_listen_fd=fd)
        store = distributed.PrefixStore(f"baton {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", whole)
        if seat.shard.rank:
            lines = [
                RankSockets(*(_dial(store.get("rank 0").decode(), seat.shard.rank, kind, auth) for kind in range(3)))
            ]
            threading.Thread(target=_beat, args=(lines[0].heartbeat, seat.spawned), daemon=True).start()
        else:
            with listen(host, 0) as listener:
                store.set("rank 0", address := f"{own_address} {listener.getsockname()[1]}")
                lines = _welcome(listener, address, seat.shard.parallel_config.ranks, auth)
            for rank, line in enumerate(lines, 1):
                threading.Thread(target=_watch, args=(rank, line.heartbeat, serving), daemon=True).start()
        whole.set_timeout(PATIENCE)  # as ranks wait for each other to load
        return RankGroup(Group(seat.shard, store, own_address, on_gpu), lines, serving)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(f"The ranks cannot meet ({reason}). On several machines, each needs --host.") from None


def say_goodbye(company: RankGroup) -> None:
    """Of rank 0, so that the others end as having succeeded."""
    company.serving.clear()
    for line in company.lines:
        with contextlib.suppress(OSError):
            line.heartbeat.sendall(_BEAT)


def ask_to_drain(company: RankGroup) -> None:
    with contextlib.suppress(OSError):
        company.lines[0].heartbeat.sendall(_DRAIN)


def report_failure(company: RankGroup, cause: str) -> None:
    """Of a rank other than 0, which repeats them."""
    with contextlib.suppress(OSError):
        company.lines[0].heartbeat.sendall(cause.encode(errors="replace"))


def _hello(address: str, rank: int, kind: int, auth: ClusterAuth) -> bytes:
    return (b"%d %d " % (rank, kind) + auth.token(f"rank {rank}", address)).ljust(_HELLO_BYTES)


def _dial(address: str, rank: int, kind: int, auth: ClusterAuth) -> socket.socket:
    host, port = address.split()
    line = socket.create_connection((host, int(port)))
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    line.sendall(_hello(address, rank, kind, auth))
    if not line.recv(1):
        raise SetupError(f"Rank 0 turned rank {rank} away. Give every rank the same --cluster-secret.")
    return line


def _welcome(listener: socket.socket, address: str, ranks: int, auth: ClusterAuth) -> list[RankSockets]:
    end_s = time.monotonic() + _MEETING.total_seconds()
    places = list(itertools.product(range(1, ranks), range(3)))
    found: dict[tuple[int, int], socket.socket] = {}
    while len(found) < len(places):
        try:
            listener.settimeout(max(1e-3, end_s - time.monotonic()))
            line, (caller, *_) = listener.accept()
        except TimeoutError:
            absent = ", ".join(map(str, sorted({rank for rank, _ in {*places} - found.keys()})))
            raise SetupError(f"These ranks have not come within {_MEETING}: {absent}. See their logs.") from None
        with contextlib.ExitStack() as unwanted, contextlib.suppress(OSError):
            unwanted.enter_context(line).settimeout(_HELLO_S)
            hello = line.recv(_HELLO_BYTES, socket.MSG_WAITALL)
            for place in places:
                if hmac.compare_digest(hello, _hello(address, *place, auth)):
                    line.settimeout(None)
                    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line.sendall(b"\0")
                    found[place], _ = line, unwanted.pop_all()
                    break
            else:
                log.warning("A caller from %s is no rank with this --cluster-secret. Waiting on.", caller)
    return [RankSockets(*(found[rank, kind] for kind in range(3))) for rank in range(1, ranks)]


def _beat(line: socket.socket, quiet: bool) -> None:
    line.settimeout(_BEAT_S)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _CUT_OFF_MS)
    with contextlib.suppress(OSError):
        while True:
            line.sendall(_BEAT)
            with contextlib.suppress(TimeoutError):
                if line.recv(1):  # all that rank 0 ever says here is goodbye
                    line.settimeout(None)
                    with contextlib.suppress(OSError):
                        line.recv(1)
                    os._exit(0)
                break
    if quiet:
        os._exit(1)
    give_up("Rank 0 has ended, so this rank ends too.")


def _watch(rank: int, line: socket.socket, serving: threading.Event) -> None:
    """It counts waits, which unlike the clock stand still while this process is itself frozen."""
    line.settimeout(_BEAT_S)
    words, missed = b"", 0
    while missed < _MISSED_BEATS:
        try:
            data, missed = line.recv(4096), 0
        except TimeoutError:
            missed += serving.is_set()
            continue
        except OSError:
            data = b""
        if not data:
            give_up(words.decode(errors="replace") or f"Rank {rank} has ended, so its worker ends too.")
        if _DRAIN in data:
            os.kill(os.getpid(), signal.SIGTERM)
        words += data.translate(None, _BEAT + _DRAIN)
    give_up(f"Rank {rank} has been silent for {_MISSED_BEATS * _BEAT_S:g} s, so its worker ends.")
