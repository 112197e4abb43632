"""Reads the keys and certificates that flags name, so that a bad one is a clear error at start-up."""

import re
import ssl
from pathlib import Path
from urllib.parse import unquote

from baton.settings import ClusterSettings, ProxySettings
from serving_core.errors import SetupError
from serving_core.rpc.auth import ClusterAuth, is_loopback

# What examples have in place of a secret: this project's own, the usual others, and a variable that was not filled in.
_PLACEHOLDER = re.compile(
    r"""(?i:(sk-)?((change|replace)[-_]?(me|this|it)([-_].*|[\d!]*)|placeholder
        |your[-_]?((api|admin|cluster|redis)[-_]?)?(key|secret|password|token)([-_]?here)?))
    |KEY|SECRET|PASSWORD|(sk-)?(\.\.\.|…)|<.*>|\$\(.*\)|\$\{.*\}""",
    re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"://[^:/@]*:(.*)@|[?&]password=([^&]*)")


def read_cluster_auth(settings: ClusterSettings, *, serves: bool) -> ClusterAuth:
    """`serves`: this process, or one that it starts, listens for gRPC."""
    if settings.cluster_secret is not None and not settings.cluster_secret.strip():
        raise SetupError("--cluster-secret is empty. Give a long random value, or leave it out.")
    secret = settings.cluster_secret and settings.cluster_secret.strip()
    if secret:
        check_real(secret, "--cluster-secret")
    certificate, key, authority = settings.cluster_cert, settings.cluster_key, settings.cluster_ca
    if not (certificate or key or authority):
        return ClusterAuth(secret)
    if serves or not (authority or certificate):
        check_pair(certificate, key, "--cluster-cert", "--cluster-key")
    authority = authority or certificate
    assert authority
    check_authority(authority, "--cluster-ca")
    own = [path.read_bytes() if serves and path else None for path in (certificate, key)]
    return ClusterAuth(secret, authority.read_bytes(), *own)


def check_front(settings: ProxySettings) -> None:
    for key in settings.api_key or []:
        check_own_key(key, "An --api-key")
    if settings.admin_key is not None:
        check_own_key(settings.admin_key, "--admin-key")
    _check_exposure(settings)
    if settings.ssl_certfile or settings.ssl_keyfile:
        key_file = settings.ssl_keyfile or settings.ssl_certfile
        check_pair(
            settings.ssl_certfile,
            key_file,
            "--ssl-certfile",
            "--ssl-keyfile" if settings.ssl_keyfile else "no --ssl-keyfile, so the key in",
        )


def _check_exposure(settings: ProxySettings) -> None:
    if settings.api_key or settings.admin_key or settings.behind_gateway or is_loopback(settings.host):
        return
    ways_out = "Set BATON_API_KEY, or if a gateway in front checks the clients, give --behind-gateway"
    if settings.published_host is None:
        raise SetupError(
            f"--host {settings.host} is beyond loopback and there is no --api-key, so anyone could use this server. "
            f"{ways_out}. In a container that is published only on loopback, set BATON_PUBLISHED_HOST=127.0.0.1."
        )
    if not is_loopback(settings.published_host.strip("[]")):
        raise SetupError(
            f"The port is published on {settings.published_host}, beyond loopback, and there is no --api-key, "
            f"so anyone could use this server. {ways_out} (BATON_BEHIND_GATEWAY=true)."
        )


def check_real(secret: str, called: str) -> None:
    """Refuse a placeholder. Anyone who has read the example knows it."""
    if _PLACEHOLDER.fullmatch(secret):
        raise SetupError(
            f"{called} is a placeholder, such as change-me, and no secret. Use what `openssl rand -hex 24` prints. "
            "For Compose, `deploy/make-env` writes real secrets to .env."
        )


def check_redis_password(url: str | None) -> None:
    found = _URL_PASSWORD.search(url or "")
    if found:
        check_real(unquote(found[1] or found[2] or ""), "The password in --redis")


def check_key(key: str, called: str) -> None:
    if not re.fullmatch("[!-~]+", key):
        raise SetupError(f"{called} is empty, or has a space or a character that an HTTP header cannot carry.")


def check_own_key(key: str, called: str) -> None:
    """For a key that this process asks of others. One that it only sends is for that server to judge."""
    check_key(key, called)
    check_real(key, called)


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
