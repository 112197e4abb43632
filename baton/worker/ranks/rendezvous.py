"""Connects a worker's ranks, and ends them all when one ends.

Rank 0 has three sockets to each other rank: for the heartbeat, for steps, and for commands about transfers.
On the heartbeat's socket a follower sends a byte every second, a request to drain, or the text of its failure.
Rank 0 sends only one byte there, when it exits in good order.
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
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta

from torch import distributed

from baton.worker.ranks.rank_info import RankInfo, exit_with_error
from model_engine.distributed import ALONE, PATIENCE, Group
from serving_core.errors import SetupError
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.sockets import listen

log = logging.getLogger(__name__)

_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)  # for all ranks to have been started
_RANK_0_KEY = "rank 0"  # in the store: the address that the other ranks dial
_SOCKETS_PER_RANK = 3
_HELLO_TIMEOUT_S = 5.0
_HELLO_BYTES = 64
_HEARTBEAT_S = 1.0
_MAX_MISSED_BEATS = 6
_ACK_TIMEOUT_MS = 30_000  # a follower ends after this long without an acknowledgement from rank 0's machine

_WELCOME = b"\0"
_BEAT = b"\0"
_DRAIN = b"\1"
_GOODBYE = b"\0"

_SocketId = tuple[int, int]  # a follower's rank, and the index of the socket within its `RankSockets`


@dataclass(frozen=True)
class RankSockets:
    """The connections between rank 0 and one other rank."""

    heartbeat: socket.socket
    steps: socket.socket
    transfers: socket.socket


@dataclass(frozen=True)
class RankGroup:
    """One rank's links to the other ranks of its worker. The default is a worker of one rank."""

    group: Group = ALONE
    peers: list[RankSockets] = field(default_factory=list)  # on rank 0: ranks 1 and up; on any other: rank 0 alone
    serving: threading.Event = field(default_factory=threading.Event)  # until set, a rank may be too busy to beat


def rendezvous(rank_info: RankInfo, host: str, own_host: str, auth: ClusterAuth, *, on_gpu: bool) -> RankGroup:
    """Wait for all ranks to connect. Rank 0 listens on `host`, and other ranks reach this one at `own_host`."""
    if rank_info.num_ranks == 1:
        return RankGroup()
    if rank_info.num_local_ranks == rank_info.num_ranks:
        host = own_host = "127.0.0.1"
    serving = threading.Event()
    try:
        tcp_store = _open_store(rank_info)
        store = distributed.PrefixStore(f"baton {os.environ.get('TORCHELASTIC_RESTART_COUNT')}", tcp_store)
        if rank_info.shard.rank == 0:
            with listen(host, 0) as listener:
                address = f"{own_host} {listener.getsockname()[1]}"
                store.set(_RANK_0_KEY, address)
                peers = _accept_followers(listener, address, rank_info.num_ranks, auth)
            for rank, sockets in enumerate(peers, 1):
                threading.Thread(target=_watch_heartbeat, args=(rank, sockets.heartbeat, serving), daemon=True).start()
        else:
            rank_0 = _dial_rank_0(store.get(_RANK_0_KEY).decode(), rank_info.shard.rank, auth)
            threading.Thread(target=_send_heartbeat, args=(rank_0.heartbeat, rank_info.spawned), daemon=True).start()
            peers = [rank_0]
        tcp_store.set_timeout(PATIENCE)  # as ranks wait for each other to load
        return RankGroup(Group(rank_info.shard, store, own_host, on_gpu), peers, serving)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(f"The ranks cannot meet ({reason}). On several machines, each needs --host.") from None


def say_goodbye(ranks: RankGroup) -> None:
    """Rank 0 calls this before it exits, so that the others exit with status 0."""
    ranks.serving.clear()
    for sockets in ranks.peers:
        with contextlib.suppress(OSError):
            sockets.heartbeat.sendall(_GOODBYE)


def ask_to_drain(ranks: RankGroup) -> None:
    """A follower passes a stop signal on to rank 0."""
    with contextlib.suppress(OSError):
        ranks.peers[0].heartbeat.sendall(_DRAIN)


def report_failure(ranks: RankGroup, cause: str) -> None:
    """A follower tells rank 0 why it is about to exit. Rank 0 prints that as its own error."""
    with contextlib.suppress(OSError):
        ranks.peers[0].heartbeat.sendall(cause.encode(errors="replace"))


def _open_store(rank_info: RankInfo) -> distributed.TCPStore:
    host, port = rank_info.store_address
    listen_fd = rank_info.store_listener.detach() if rank_info.store_listener else None
    return distributed.TCPStore(
        host,
        port,
        is_master=listen_fd is not None,
        timeout=_RENDEZVOUS_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listen_fd,
    )


def _hello(address: str, rank: int, index: int, auth: ClusterAuth) -> bytes:
    """The first bytes on a socket. They say which one it is, and prove that the caller has the cluster's secret."""
    hello = b"%d %d " % (rank, index) + auth.token(f"rank {rank}", address)
    return hello.ljust(_HELLO_BYTES)


def _dial_rank_0(address: str, rank: int, auth: ClusterAuth) -> RankSockets:
    host, port = address.split()
    connections = []
    for index in range(_SOCKETS_PER_RANK):
        connection = socket.create_connection((host, int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_hello(address, rank, index, auth))
        if not connection.recv(len(_WELCOME)):
            raise SetupError(f"Rank 0 turned rank {rank} away. Give every rank the same --cluster-secret.")
        connections.append(connection)
    return RankSockets(*connections)


def _accept_followers(listener: socket.socket, address: str, num_ranks: int, auth: ClusterAuth) -> list[RankSockets]:
    deadline = time.monotonic() + _RENDEZVOUS_TIMEOUT.total_seconds()
    followers = range(1, num_ranks)
    indices = range(_SOCKETS_PER_RANK)
    hellos = {
        (rank, index): _hello(address, rank, index, auth) for rank, index in itertools.product(followers, indices)
    }
    accepted: dict[_SocketId, socket.socket] = {}
    while len(accepted) < len(hellos):
        try:
            listener.settimeout(max(1e-3, deadline - time.monotonic()))
            connection, caller = listener.accept()
        except TimeoutError:
            absent = sorted({rank for rank, _ in hellos.keys() - accepted.keys()})
            raise SetupError(
                f"These ranks have not come within {_RENDEZVOUS_TIMEOUT}: {', '.join(map(str, absent))}. "
                "See their logs."
            ) from None
        socket_id = _answer_hello(connection, caller[0], hellos)
        if socket_id is None:
            connection.close()
        else:
            accepted[socket_id] = connection
    return [RankSockets(*(accepted[rank, index] for index in indices)) for rank in followers]


def _answer_hello(connection: socket.socket, caller: str, hellos: Mapping[_SocketId, bytes]) -> _SocketId | None:
    """Which socket this is. None if the caller is no rank of this worker, or has gone."""
    with contextlib.suppress(OSError):
        connection.settimeout(_HELLO_TIMEOUT_S)
        received = connection.recv(_HELLO_BYTES, socket.MSG_WAITALL)
        for socket_id, expected in hellos.items():
            if hmac.compare_digest(received, expected):
                connection.settimeout(None)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(_WELCOME)
                return socket_id
        log.warning("A caller from %s is no rank with this --cluster-secret. Waiting on.", caller)
    return None


def _send_heartbeat(connection: socket.socket, spawned: bool) -> None:
    """A follower's thread. It ends this process when rank 0 ends."""
    if _beat_until_goodbye(connection):
        connection.settimeout(None)
        with contextlib.suppress(OSError):
            connection.recv(1)  # which returns once rank 0 has exited
        os._exit(0)
    if spawned:  # rank 0 has already printed the cause to the same log
        os._exit(1)
    exit_with_error("Rank 0 has ended, so this rank ends too.")


def _beat_until_goodbye(connection: socket.socket) -> bool:
    """False if the connection ends without a goodbye."""
    connection.settimeout(_HEARTBEAT_S)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _ACK_TIMEOUT_MS)
    try:
        while True:
            connection.sendall(_BEAT)
            with contextlib.suppress(TimeoutError):
                return connection.recv(1) == _GOODBYE
    except OSError:
        return False


def _watch_heartbeat(rank: int, connection: socket.socket, serving: threading.Event) -> None:
    """A thread of rank 0. It ends this process when the follower ends or falls silent.

    It counts timeouts and does not read the clock, so time for which this process was itself frozen does not count.
    """
    connection.settimeout(_HEARTBEAT_S)
    failure = b""
    missed_beats = 0
    while missed_beats < _MAX_MISSED_BEATS:
        try:
            data = connection.recv(4096)
        except TimeoutError:
            if serving.is_set():
                missed_beats += 1
            continue
        except OSError:
            data = b""
        if not data:
            exit_with_error(failure.decode(errors="replace") or f"Rank {rank} has ended, so its worker ends too.")
        missed_beats = 0
        if _DRAIN in data:
            os.kill(os.getpid(), signal.SIGTERM)
        failure += data.translate(None, delete=_BEAT + _DRAIN)
    exit_with_error(f"Rank {rank} has been silent for {_MAX_MISSED_BEATS * _HEARTBEAT_S:g} s, so its worker ends.")
