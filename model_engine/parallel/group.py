"""What a worker's ranks do together: NCCL on GPUs, and Gloo on a CPU. Every rank must make the same calls in turn."""

import contextlib
import os
from datetime import timedelta
from typing import Any

from torch import Tensor, distributed

from serving_core.errors import SetupError
from serving_core.sharding import Shard
from serving_core.sockets import interface_of

PATIENCE = timedelta(hours=6)  # a lost or frozen rank is noticed by its heartbeat, and not here


class Group:
    def __init__(
        self, shard: Shard, store: distributed.Store | None = None, host: str = "", on_gpu: bool = False
    ) -> None:
        """A lone rank needs no store."""
        self.shard, self._store, self._rounds = shard, store, 0
        tp, pp = shard.degree.tp, shard.degree.pp
        self._stage = _form(store, f"stage {shard.stage}", shard.part, tp, host, on_gpu)
        self._pipe = _form(store, f"pipe {shard.part}", shard.stage, pp, host, on_gpu)

    def add_up(self, x: Tensor) -> None:
        self._stage.allreduce([x]).wait()

    def gather(self, x: Tensor, out: Tensor) -> None:
        """`out` has a leading axis more, for the stage's ranks."""
        self._stage.allgather([list(out)], [x]).wait()

    def hand_on(self, x: Tensor) -> None:
        self._pipe.send([x], self.shard.stage + 1, 0).wait()

    def take(self, x: Tensor) -> None:
        self._pipe.recv([x], self.shard.stage - 1, 0).wait()

    def exchange(self, value: bytes) -> list[bytes]:
        """For start-up: what each rank gave."""
        if self._store is None:
            return [value]
        self._rounds += 1
        self._store.set(f"round {self._rounds}/{self.shard.rank}", value.hex())
        keys = [f"round {self._rounds}/{rank}" for rank in range(self.shard.degree.ranks)]
        return [bytes.fromhex(self._store.get(key).decode()) for key in keys]

    def least(self, number: int) -> int:
        return min(map(int, self.exchange(b"%d" % number)))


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
