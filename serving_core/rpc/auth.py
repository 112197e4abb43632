"""How the processes of one cluster know each other: a shared secret, and TLS for their gRPC."""

import hmac
import ipaddress
import socket
from dataclasses import dataclass, field

from serving_core.errors import SetupError
from serving_core.kv.block_hash import hash_fields

TLS_NAME = "baton"  # workers come and go at any address, so their certificate has this one name


@dataclass(frozen=True)
class ClusterAuth:
    """The cluster secret and the TLS files of one process."""

    secret: str | None = field(default=None, repr=False)
    authority: bytes | None = None  # PEM. With it, every call is over TLS.
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)

    def token(self, worker_id: str, address: str) -> bytes:
        """What a caller shows to one process at one address.

        The secret itself is never sent, so an impostor at another address learns nothing of use.
        """
        return self._sign(b"token", worker_id, address)

    def signature(self, worker_id: str, address: str) -> bytes:
        """What a worker puts in the directory, to show that it has the cluster secret."""
        return self._sign(b"signature", worker_id, address)

    def check_exposure(self, host: str) -> None:
        """Refuse to listen beyond loopback without a secret."""
        if not self.secret and not is_loopback(host):
            raise SetupError(
                f"--host {host} is beyond loopback, so a worker there needs --cluster-secret. "
                "Set BATON_CLUSTER_SECRET to the same long random value for every worker and proxy."
            )

    def _sign(self, purpose: bytes, worker_id: str, address: str) -> bytes:
        if not self.secret:
            return b""
        message = hash_fields(purpose=purpose, worker=worker_id.encode(), address=address.encode())
        return hmac.digest(self.secret.encode(errors="surrogateescape"), message, "sha256")


OPEN = ClusterAuth()


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False
