"""What UCX can do on this machine, and so whether a part is staged on the GPU or the host for it.

UCX accepts GPU memory over any link. But where it can neither map nor register that memory, it
copies segments of 8 KB and waits for the GPU after each. One copy to pinned host memory is many
times faster.
"""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

from kv_transfer.transports.host_id import host_id
from serving_core.rpc import baton_pb2 as pb

_RDMA_PORTS = Path("/sys/class/infiniband")
_RDMA_TRANSPORT = re.compile(r"(rc|dc|ud)_\w+|srd")


def rdma_ports(root: Path = _RDMA_PORTS) -> list[str]:
    """This machine's RDMA ports, as UCX_NET_DEVICES names them."""
    return sorted(f"{port.parent.parent.name}:{port.name}" for port in root.glob("*/ports/*"))


def read_abilities(context_info: str, gpu_registration: Callable[[], str] | None) -> pb.UcxAbilities:
    """Parse UCX's report on its context and, with a GPU, its report on a trial allocation there."""
    domains = dict(re.findall(r"md (\d+) +: +component \d+ +(\S+)", context_info))
    resources = re.findall(r"resource \d+ +: +md (\d+) .* (\w+)/\S+", context_info)
    transports = {transport for _, transport in resources}
    rdma_domains = {domains[domain] for domain, transport in resources if _RDMA_TRANSPORT.fullmatch(transport)}
    abilities = pb.UcxAbilities(rdma=bool(rdma_domains))
    if gpu_registration and "cuda_copy" in transports:
        abilities.cuda_ipc = "cuda_ipc" in transports
        if rdma_domains:
            registered = gpu_registration().partition("registered on:")[2].partition("\n")[0]
            abilities.registers_gpu_memory = not rdma_domains.isdisjoint(registered.split())
    return abilities


def try_registering(context_handle: int, memory_type: str) -> str:
    """UCX's report on allocating and registering some memory. ucxx has no call for it."""
    libc = ctypes.CDLL(None)
    libc.fmemopen.restype = ctypes.c_void_p
    text = ctypes.create_string_buffer(1 << 14)
    stream = ctypes.c_void_p(libc.fmemopen(text, ctypes.c_size_t(len(text) - 1), b"w"))
    try:
        ucp = ctypes.CDLL("libucp.so.0")  # the one that ucxx has loaded
        ucp.ucp_mem_print_info(f"2m,{memory_type}".encode(), ctypes.c_void_p(context_handle), stream)
    finally:
        libc.fclose(stream)
    return text.value.decode()


def start_cuda() -> None:
    """Give this thread its CUDA context, without which UCX cannot allocate on the GPU."""
    import torch

    torch.cuda.synchronize()


def add_gpu_facts(abilities: pb.UcxAbilities) -> None:
    """Record which GPUs UCX's own CUDA IPC can reach from this process."""
    import torch

    own = torch.cuda.current_device()
    others = [index for index in range(torch.cuda.device_count()) if index != own]
    reached = [own, *(index for index in others if torch.cuda.can_device_access_peer(own, index))]
    abilities.gpus.extend(str(torch.cuda.get_device_properties(index).uuid) for index in reached)
    abilities.pid_namespace = f"{host_id()} {Path('/proc/self/ns/pid').readlink()}"
    allocator = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    if re.search(r"expandable_segments: *True|cudaMallocAsync", allocator):  # such memory has no IPC handle
        abilities.cuda_ipc = False


def stages_on_gpu(ours: pb.UcxAbilities, theirs: pb.UcxAbilities) -> bool:
    """Whether this end gives UCX GPU memory for that peer. The two ends need not agree."""
    if ours.registers_gpu_memory and theirs.rdma:
        return True
    if not ours.cuda_ipc or not theirs.cuda_ipc:
        return False
    return ours.pid_namespace == theirs.pid_namespace and theirs.gpus[0] in ours.gpus
