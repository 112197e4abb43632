"""`baton status` and `baton chat`: the commands that talk to a running proxy."""

import contextlib
import json
import ssl
import time
from collections.abc import Iterator
from typing import Any

import httpx
from rich.console import Console
from rich.table import Table

from baton.credentials import check_authority, check_key
from baton.settings import ClientSettings
from pool_tuner.report.terminal import make_console, plain
from serving_core.errors import SetupError

_EVENTS_SHOWN = 5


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


def status(to: ClientSettings, as_json: bool) -> None:
    with _connect(to, to.admin_key or (to.api_key[0] if to.api_key else None)) as client:
        cluster = _get(client, "/cluster", "workers")
    if as_json:
        print(json.dumps(cluster, indent=2))
        return
    table = Table(
        "worker", "role", "pid", "state", "running", "waiting", "blocks held", "preempted", box=None, pad_edge=False
    )
    for worker in cluster["workers"]:
        cells = [worker[name] for name in ("id", "role", "pid", "state", "running", "waiting")]
        table.add_row(*map(plain, [*cells, f"{worker['blocks_held']}/{worker['blocks_total']}", worker["preemptions"]]))
    console = make_console()
    console.print(table if cluster["workers"] else "No workers.")
    lines = [_why_idle(worker) for worker in cluster["workers"]]
    lines += map(_event_line, cluster["events"][-_EVENTS_SHOWN:])
    if cluster["random_weights"]:
        lines.append("Random weights (--load-format dummy): every answer is noise.")
    lines += [f"Requests in flight: {cluster['in_flight']}", cluster["bottleneck"]["text"], _recommendation(cluster)]
    console.print(plain("\n".join(filter(None, lines))), soft_wrap=True)


def _why_idle(worker: dict[str, Any]) -> str:
    reasons = [worker["mismatch"] and f"its {worker['mismatch']}.", worker["unreachable"], worker["fix"]]
    return f"{worker['id']} gets no requests: {' '.join(filter(None, reasons))}" if any(reasons) else ""


def _event_line(event: dict[str, Any]) -> str:
    return f"{time.strftime('%b %d %H:%M:%S', time.localtime(event['time']))}  {event['text']}"


def _recommendation(cluster: dict[str, Any]) -> str:
    """For the pools that the cluster has, or is told to have."""
    pools = {worker["role"] for worker in cluster["workers"]} | set(cluster["bottleneck"]["add"])
    sizes = [f"{count} {pool}" for pool, count in cluster["recommended"].items() if pool in pools]
    return f"Recommended for the present traffic: {' and '.join(sizes)}" if sizes else ""


def chat(to: ClientSettings, system: str | None, temperature: float, max_tokens: int) -> None:
    console, opening = make_console(), [{"role": "system", "content": system}] if system else []
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing and history)
    with _connect(to, to.api_key[0] if to.api_key else to.admin_key) as client:
        model = _get(client, "/v1/models", "data")["data"][0]["id"]
        console.print(
            plain(f"{model}. /new starts afresh, Ctrl-C stops an answer, /exit or Ctrl-D leaves."), style="dim"
        )
        messages = opening
        while True:
            try:
                line = input("> ").strip()
            except KeyboardInterrupt:  # as in a shell, it drops the line
                print()
                continue
            except EOFError:
                print()
                return
            if line == "/exit":
                return
            if line == "/new":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                body = {"model": model, "messages": asked, "temperature": temperature, "max_tokens": max_tokens}
                try:
                    messages = [*asked, {"role": "assistant", "content": _answer(client, body, console)}]
                except _Refused as error:
                    console.print(f"\n{error}\nThat turn is forgotten; /new starts afresh.", style="red")
                except KeyboardInterrupt:
                    console.print("\nStopped; that turn is forgotten.", style="dim")


def _answer(client: httpx.Client, body: dict[str, Any], console: Console) -> str:
    """Print an answer as it comes, then its timings."""
    parts, arrivals, sent_at = [], [], time.perf_counter()
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/v1/chat/completions", content=json.dumps(body)) as response:
        _check(response)
        for event in _events(response):
            if "error" in event:
                raise _Refused(plain(event["error"]["message"]))
            for choice in event["choices"]:
                arrivals.append(time.perf_counter())
                parts.append(choice["delta"]["content"])
                print(plain(choice["delta"].get("reasoning_content", "") + parts[-1]), end="", flush=True)
    tokens, route = event["usage"]["completion_tokens"], event["baton"]
    figures = [f"TTFT {1e3 * (arrivals[0] - sent_at):.0f} ms"]
    if tokens > 1:
        figures.append(f"{(tokens - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s")
    workers = " -> ".join(filter(None, (route["prefill_worker"], route["decode_worker"])))
    console.print(plain("\n" + ", ".join([*figures, f"{tokens} tokens", workers])), style="dim", soft_wrap=True)
    return "".join(parts)


def _events(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """Split on bytes: as text, a line would also end at a U+2028 inside an answer."""
    rest = b""
    for data in response.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))
