"""Joins the transports of a worker's ranks into one, which rank 0 drives."""

import asyncio

from baton.worker.build_engine import WorkerParts
from baton.worker.ranks.rendezvous import RankGroup
from kv_transfer.remote_rank import RemoteRank
from kv_transfer.resharding import LocalRank, RankTransfers, ReshardingTransport
from kv_transfer.transports.base import Transport
from kv_transfer.transports.nccl.device_lock import DeviceLock, random_lock_order
from model_engine.distributed import Group
from serving_core.rpc import baton_pb2 as pb


def share_addresses(group: Group, address: bytes, device_lock: DeviceLock, role: str) -> list[bytes]:
    """Every rank calls this, and gets every rank's transport address. All also adopt rank 0's lock order.

    Prefill workers come early in the order, so that a decode worker's steps do not wait while a prompt is computed
    elsewhere.
    """
    lock_orders = group.exchange(b"%d" % random_lock_order(early=role == "prefill"))
    device_lock.order = int(lock_orders[0])
    return group.exchange(address)


async def join_transports(
    ranks: RankGroup, parts: WorkerParts, own_transport: Transport, addresses: list[bytes]
) -> ReshardingTransport:
    """On rank 0: a transport that moves whole blocks, by having each rank move its part."""
    transfers: list[RankTransfers] = [LocalRank(own_transport, parts.runner.kv_buffers, parts.loaded.offload_store)]
    for sockets in ranks.peers:
        reader, writer = await asyncio.open_connection(sock=sockets.transfers)
        transfers.append(RemoteRank(reader, writer))
    shape = parts.config.whole_shape
    tp = ranks.group.shard.parallel_config.tp
    layout = pb.RankLayout(addresses=addresses, tp=tp, layers=shape.layers, kv_heads=shape.kv_heads)
    return ReshardingTransport(own_transport.name, transfers, layout, parts.blocks_per_batch)
