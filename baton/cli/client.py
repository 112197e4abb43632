"""`baton status` and `baton chat`: the commands that talk to a running proxy."""

import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

import httpx

from baton.credentials import check_authority, check_key
from baton.settings import ClientSettings
from pool_tuner.report.terminal import plain
from serving_core.errors import SetupError


class _Refused(Exception):
    pass


@contextlib.contextmanager
def _connect(to: ClientSettings, key: str | None) -> Iterator[httpx.Client]:
    url, verify = to.url, check_authority(to.ssl_ca, "--ssl-ca") if to.ssl_ca else ssl.create_default_context()
    if key:
        check_key(key, "The key")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        with httpx.Client(
            base_url=base, timeout=httpx.Timeout(10, read=None), headers=headers, verify=verify
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        advice = "Start `baton up`, or check --url and its http:// or https://"
        advice = "Give --ssl-ca the certificate's signer" if "CERTIFICATE_VERIFY" in str(error) else advice
        raise SetupError(f"No answer from {url} ({error}). {advice}.") from None
    except _Refused as error:
        raise SetupError(str(error)) from None


def _check(response: httpx.Response) -> None:
    if response.is_error:
        response.read()
        try:
            message = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = f"{response.url} answered {response.status_code}. Is it a Baton proxy?"
        if response.status_code == 401:
            message = "The server wants one of its keys. Give --api-key, or for the status --admin-key if it has one."
        raise _Refused(plain(message))


def _get(client: httpx.Client, path: str, key: str) -> Any:
    response = client.get(path, timeout=10)
    _check(response)
    with contextlib.suppress(ValueError, TypeError):
        if key in (body := response.json()):
            return body
    raise _Refused(f"{response.url} did not answer as a Baton proxy does. Check --url.")
