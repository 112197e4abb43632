"""Ranks whose device locks had different orders could deadlock, and only on GPUs under load."""

from concurrent.futures import ThreadPoolExecutor

from torch import distributed

from baton.worker.ranks.transfers import receive_lock_order, send_lock_order
from kv_transfer.transports.nccl.device_lock import random_lock_order
from model_engine.distributed import Group
from serving_core.sharding import ParallelConfig, Shard


def test_every_follower_gets_the_order_of_rank_0():
    store = distributed.HashStore()
    order = random_lock_order()

    def run_rank(rank):
        group = Group(Shard(ParallelConfig(3, 1), rank), store, "127.0.0.1")
        if rank == 0:
            return send_lock_order(group, order)
        return receive_lock_order(group)

    with ThreadPoolExecutor(3) as threads:
        _, *received = threads.map(run_rank, range(3))
    assert received == [order, order]
