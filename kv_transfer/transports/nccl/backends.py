"""What differs between Gloo and NCCL: how a group is formed, and how to wait for an operation."""

import os
import threading
import time
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import distributed

from kv_transfer.transports.base import STALL_S
from serving_core.errors import SetupError
from serving_core.rpc.sockets import interface_of

_POLL_S = 1e-4
_NCCL_FORMING_S = 60  # a cold start searches the topology and loads NCCL's kernels


class Backend(Protocol):
    """A torch.distributed backend, as the `nccl` transport uses it."""

    device: torch.device
    gpu_id: str  # empty on a CPU

    def form(self, store: distributed.Store, rank: int, deadline_s: float) -> Any:
        """Form a process group of two, which is independent of torch's default group."""

    def wait(self, work: distributed.Work, deadline_s: float, given_up: threading.Event) -> None:
        """Raises `RuntimeError` unless the operation has succeeded by the deadline."""


class Gloo:
    """The backend between CPUs."""

    device = torch.device("cpu")
    gpu_id = ""

    def __init__(self, host: str) -> None:
        self._host = host

    def form(self, store: distributed.Store, rank: int, deadline_s: float) -> Any:
        group: Any = distributed.ProcessGroupGloo
        options = group._Options()
        options._devices = [group.create_device(hostname=self._host)]
        options._threads = 1
        options._timeout = timedelta(seconds=deadline_s)
        return group(store, rank, 2, options)

    def wait(self, work: distributed.Work, deadline_s: float, given_up: threading.Event) -> None:
        # Gloo's work cannot be polled or interrupted, but it notices a closed socket at once.
        work.wait(timedelta(seconds=deadline_s))


class Nccl:
    """The backend between GPUs."""

    def __init__(self, host: str, *, holds_up_steps: bool = False) -> None:
        """If forming a group `holds_up_steps`, this worker's own groups have already warmed NCCL up."""
        if not distributed.is_nccl_available():
            raise SetupError("--transport nccl needs a build of torch with NCCL. Use --transport auto.")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.gpu_id = str(torch.cuda.get_device_properties(self.device).uuid)
        # By default torch ends the whole process when a group fails. Here only that group is aborted.
        os.environ |= {
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
            "TORCH_NCCL_ENABLE_MONITORING": "0",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
            "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(int(STALL_S) if holds_up_steps else _NCCL_FORMING_S),
            # By default the watchdog sleeps for a minute, and ending the group waits for it.
            "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
        }
        if interface := interface_of(host):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")

    def form(self, store: distributed.Store, rank: int, deadline_s: float) -> Any:
        torch.cuda.set_device(self.device)
        options = distributed.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        # A blocking start would wait for ever for a peer that has died.
        options.config.blocking = 0
        options._timeout = timedelta(seconds=_NCCL_FORMING_S)  # it bounds an abort
        return distributed.ProcessGroupNCCL(store, rank, 2, options)

    def wait(self, work: distributed.Work, deadline_s: float, given_up: threading.Event) -> None:
        # The kernel spins on the GPU until its peer comes, so it must be aborted as soon as the
        # peer is known to be lost.
        end = time.monotonic() + deadline_s
        while not work.is_completed():
            if given_up.wait(_POLL_S) or time.monotonic() > end:
                raise RuntimeError("the peer did not complete the operation")
        # A failed operation counts as completed too. This raises its error.
        work.wait(timedelta(seconds=deadline_s))
