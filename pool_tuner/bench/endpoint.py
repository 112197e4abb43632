"""Finds out what a server serves, and which form of request it takes."""

import contextlib
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import aiohttp
from yarl import URL

from pool_tuner.bench.client import Client, Dialect
from pool_tuner.bench.content import Content
from pool_tuner.report.terminal import plain
from pool_tuner.workloads.workload import PromptSegment, Turn
from serving_core.errors import SetupError

_CONNECT_S, _LIST_S = 30.0, 10.0
_TRIAL = Turn((PromptSegment(0, 8),), PromptSegment(1, 2))
_NOT_UNDERSTOOD = (400, 404, 405, 422, 500, 501)


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None
    model: str | None = None  # else the first that it lists
    api: Literal["auto", "completions", "chat"] = "auto"
    timeout_s: float = 600.0  # of a whole request


@contextlib.asynccontextmanager
async def connect(endpoint: Endpoint) -> AsyncIterator[tuple[Client, int | None]]:
    """A client that has had one request served, and the model's context length if the server tells it."""
    base, api = _base(endpoint)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=endpoint.tls or True, keepalive_timeout=4),  # under uvicorn's 5 s
        timeout=aiohttp.ClientTimeout(total=endpoint.timeout_s, sock_connect=_CONNECT_S),
        headers={"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {},
    ) as session:
        card = await _model_card(session, base, endpoint.model)
        client, refusals = Client(session, base, str(card["id"]), Dialect()), []
        for dialect in _dialects(api):
            client = replace(client, dialect=dialect)
            outcome, answer = await client.send(_TRIAL, client.body(_TRIAL, Content()))
            if not outcome.error:
                room = card.get("max_model_len")
                yield client, room if isinstance(room, int) and room > 0 else None
                return
            refusals.append((answer.status in (404, 405), f"{base}{dialect.route} ({outcome.error})"))
            if answer.status not in _NOT_UNDERSTOOD:
                break
        advice = "Give its key with --api-key" if answer.status in (401, 403) else "Check --url and --model"
        raise SetupError(f"A trial request failed at {min(refusals, key=lambda refusal: refusal[0])[1]}. {advice}.")


def _base(endpoint: Endpoint) -> tuple[str, str]:
    try:
        url = URL(endpoint.url if "://" in endpoint.url else f"http://{endpoint.url}")
        if url.scheme not in ("http", "https") or not url.host or url.query or url.user or url.password:
            raise ValueError
    except ValueError:
        raise SetupError(
            "--url must be like http://HOST:PORT, with no password or query. A key goes in --api-key."
        ) from None
    text = str(url).rstrip("/")
    for route, api in (("/chat/completions", "chat"), ("/completions", "completions")):
        if text.endswith(route):
            return text.removesuffix(route), api
    return text.removesuffix("/v1") + "/v1", endpoint.api


def _dialects(api: str) -> list[Dialect]:
    """The most exact first."""
    forms = [Dialect(), Dialect(ids=False)] * (api != "chat") + [Dialect(chat=True, ids=False)] * (api != "completions")
    plainer = [(True, True), (False, True), (False, False)]
    return [replace(form, extras=extras, usage=usage) for extras, usage in plainer for form in forms]


async def _model_card(session: aiohttp.ClientSession, base: str, model: str | None) -> dict[str, Any]:
    cards, timeout = list[dict[str, Any]](), aiohttp.ClientTimeout(_LIST_S)
    try:
        async with session.get(f"{base}/models", timeout=timeout, allow_redirects=False) as response:
            with contextlib.suppress(ValueError, TypeError, LookupError):
                cards = [card for card in (await response.json(content_type=None))["data"] if card["id"]]
    except (aiohttp.ClientError, OSError) as error:
        advice = "Give --ssl-ca the certificate's signer" if "CERTIFICATE_VERIFY" in str(error) else "Check --url"
        raise SetupError(f"No answer from {base} ({plain(error) or 'timed out'}). {advice}.") from None
    if model:
        return next((card for card in cards if card["id"] == model), {"id": model})
    if response.status in (401, 403):
        raise SetupError(f"{base} answered {response.status}. Give its key with --api-key.")
    if not cards:
        advice = "Wait until it is ready" if response.status == 503 else "Check --url, or name one with --model"
        raise SetupError(f"{base}/models answered {response.status}, and named no model. {advice}.")
    return cards[0]
