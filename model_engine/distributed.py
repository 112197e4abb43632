"""What a worker's ranks do together: NCCL on GPUs, and Gloo on a CPU. Every rank must make the same calls in turn."""

import contextlib
import copy
import itertools
import os
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from serving_core.errors import SetupError
from serving_core.rpc.sockets import interface_of
from serving_core.sharding import Shard

PATIENCE = timedelta(hours=6)  # a lost or frozen rank is noticed by its heartbeat, and not here
_GATHERED_BYTES = 1 << 20  # up to which one collective that moves more is quicker than two


class Group:
    def __init__(
        self, shard: Shard, store: distributed.Store | None = None, host: str = "", on_gpu: bool = False
    ) -> None:
        """A lone rank needs no store."""
        self.shard, self._store, self._rounds = shard, store, itertools.count()
        self._in_rank_order = False
        tp, pp = shard.parallel_config.tp, shard.parallel_config.pp
        self._stage = _form(store, f"stage {shard.stage}", shard.tp_rank, tp, host, on_gpu)
        self._pipe = _form(store, f"pipe {shard.tp_rank}", shard.stage, pp, host, on_gpu)

    def in_rank_order(self) -> "Group":
        """The same ranks, with sums that do not depend on the batch.

        A library's all-reduce starts each part of a buffer at another rank, so its order changes with the size.
        """
        ordered = copy.copy(self)
        ordered._in_rank_order = self.shard.parallel_config.tp > 2  # two terms have one sum
        return ordered

    def all_reduce(self, x: Tensor) -> None:
        tp, flat = self.shard.parallel_config.tp, x.view(-1)
        if not self._in_rank_order:
            self._stage.allreduce([x]).wait()
        elif x.nbytes * tp <= _GATHERED_BYTES or len(flat) % tp:
            terms = flat.new_empty(tp, len(flat))
            self.gather(flat, terms)
            flat.copy_(_sum_in_order(terms))
        else:  # each rank sums one part, which moves no more bytes than an all-reduce
            terms = torch.empty_like(flat)
            self._stage.alltoall_base(terms, flat, [], []).wait()
            self.gather(_sum_in_order(terms.view(tp, -1)).to(x.dtype), flat.view(tp, -1))

    def gather(self, x: Tensor, out: Tensor) -> None:
        """`out` has a leading axis more, for the stage's ranks."""
        self._stage.allgather([list(out)], [x]).wait()

    def send_next(self, x: Tensor) -> None:
        self._pipe.send([x], self.shard.stage + 1, 0).wait()

    def recv_prev(self, x: Tensor) -> None:
        self._pipe.recv([x], self.shard.stage - 1, 0).wait()

    def exchange(self, value: bytes) -> list[bytes]:
        """For start-up: what each rank gave."""
        if self._store is None:
            return [value]
        number = next(self._rounds)
        self._store.set(f"round {number}/{self.shard.rank}", value.hex())
        keys = [f"round {number}/{rank}" for rank in range(self.shard.parallel_config.ranks)]
        return [bytes.fromhex(self._store.get(key).decode()) for key in keys]

    def all_reduce_min(self, number: int) -> int:
        return min(map(int, self.exchange(b"%d" % number)))


def _sum_in_order(terms: Tensor) -> Tensor:
    """Of the rows, in float32."""
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    return total


def _form(store: distributed.Store | None, name: str, rank: int, size: int, host: str, on_gpu: bool) -> Any:
    if store is None or size == 1:
        return None
    kind: Any = distributed.ProcessGroupNCCL if on_gpu else distributed.ProcessGroupGloo
    if on_gpu:
        if "NCCL_SOCKET_IFNAME" not in os.environ and host != "127.0.0.1":  # it would also bind the hand-off's groups
            with contextlib.suppress(SetupError):  # not an interface's address, so NCCL chooses
                os.environ["NCCL_SOCKET_IFNAME"] = f"={interface_of(host)}"
        options = kind.Options()
    else:
        options = kind._Options()
        options._devices, options._threads = [kind.create_device(hostname=host)], 1
    options._timeout = PATIENCE
    return kind(distributed.PrefixStore(name, store), rank, size, options)


ALONE = Group(Shard())
