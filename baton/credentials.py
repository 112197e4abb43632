"""Reads the keys and certificates that flags name, so that a bad one is a clear error at start-up."""

import re
import ssl
from pathlib import Path

from baton.settings import ClusterSettings, ProxySettings
from serving_core.errors import SetupError
from serving_core.trust import Trust


def read_trust(settings: ClusterSettings, *, serves: bool) -> Trust:
    """`serves`: this process, or one that it starts, listens for gRPC."""
    if settings.cluster_secret is not None and not settings.cluster_secret.strip():
        raise SetupError("--cluster-secret is empty. Give a long random value, or leave it out.")
    secret = settings.cluster_secret and settings.cluster_secret.strip()
    certificate, key, authority = settings.cluster_cert, settings.cluster_key, settings.cluster_ca
    if not (certificate or key or authority):
        return Trust(secret)
    if serves or not (authority or certificate):
        check_pair(certificate, key, "--cluster-cert", "--cluster-key")
    authority = authority or certificate
    assert authority
    check_authority(authority, "--cluster-ca")
    own = [path.read_bytes() if serves and path else None for path in (certificate, key)]
    return Trust(secret, authority.read_bytes(), *own)


def check_front(settings: ProxySettings) -> None:
    for key in settings.api_key or []:
        check_key(key, "An --api-key")
    if settings.admin_key is not None:
        check_key(settings.admin_key, "--admin-key")
    if settings.ssl_certfile or settings.ssl_keyfile:
        key_file = settings.ssl_keyfile or settings.ssl_certfile
        check_pair(
            settings.ssl_certfile,
            key_file,
            "--ssl-certfile",
            "--ssl-keyfile" if settings.ssl_keyfile else "no --ssl-keyfile, so the key in",
        )


def check_key(key: str, called: str) -> None:
    if not re.fullmatch("[!-~]+", key):
        raise SetupError(f"{called} is empty, or has a space or a character that an HTTP header cannot carry.")


def check_pair(certificate: Path | None, key: Path | None, certificate_flag: str, key_flag: str) -> None:
    if not certificate or not key:
        raise SetupError(f"TLS needs both {certificate_flag} and {key_flag}.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SetupError(
            f"Cannot use {certificate_flag} {certificate} with {key_flag} {key} ({error.strerror}). "
            "They must be a PEM certificate and its key, with no passphrase."
        ) from None


def check_authority(path: Path, flag: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=path)
    except OSError as error:
        raise SetupError(f"Cannot use {flag} {path} ({error.strerror}). It must hold a PEM certificate.") from None
