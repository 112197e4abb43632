"""`baton chat`."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

import httpx
from rich.console import Console

from baton.cli.client import _check, _connect, _get, _Refused
from baton.settings import ClientSettings
from pool_tuner.report.terminal import make_console, plain


def run_chat(to: ClientSettings, system: str | None, temperature: float, max_tokens: int) -> None:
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
