"""Opens the transport that was asked for. A named one never falls back to another."""

import importlib.util
import logging

from kv_transfer.tcp import TcpTransport
from kv_transfer.transport import Transport
from kv_transfer.ucx import UcxTransport
from serving_core.errors import SetupError
from serving_core.sockets import dialled_host

log = logging.getLogger(__name__)


def open_transport(name: str, host: str, advertised_host: str, *, on_gpu: bool = False) -> Transport:
    """`name` is "auto", "tcp", "ucx" or "nccl". Between host buffers a plain socket is the fastest."""
    if name == "ucx":
        return UcxTransport(host, on_gpu=on_gpu)
    if name == "nccl":
        from kv_transfer.groups.backends import Gloo, Nccl  # these import torch
        from kv_transfer.groups.transport import GroupTransport

        backend = Nccl(host) if on_gpu else Gloo(dialled_host(host, advertised_host))
        return GroupTransport(host, advertised_host, backend)
    if name == "auto" and on_gpu and importlib.util.find_spec("ucxx"):
        try:
            return UcxTransport(host, on_gpu=on_gpu)
        except SetupError as error:
            log.warning("KV goes over TCP, as UCX cannot be used. %s", error)
    return TcpTransport(host, advertised_host)
