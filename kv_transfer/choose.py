"""Opens the transport that was asked for. A named one never falls back to another."""

from kv_transfer.tcp import TcpTransport
from kv_transfer.transport import Transport
from kv_transfer.ucx import UcxTransport


def open_transport(name: str, host: str, advertised_host: str) -> Transport:
    """`name` is "auto", "tcp" or "ucx". Between host buffers a plain socket is the faster, so "auto" is TCP."""
    return UcxTransport(host) if name == "ucx" else TcpTransport(host, advertised_host)
