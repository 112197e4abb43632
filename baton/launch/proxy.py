"""Builds a proxy from settings."""

import contextlib
import json
import socket
from pathlib import Path

import jinja2
import webencodings

from baton.credentials import check_front
from baton.settings import ProxySettings
from proxy.http.auth import Keys
from proxy.processing.served_model import ModelOverrides
from proxy.processing.tool_parser import FORMATS
from proxy.server import Options
from serving_core.errors import SetupError
from serving_core.rpc.auth import is_loopback
from serving_core.rpc.sockets import ANY_HOST, join_address
from serving_core.web_pages import ANY, WebPageRules


def proxy_options(settings: ProxySettings) -> Options:
    check_front(settings)
    overrides = ModelOverrides(
        names=[name for name in settings.served_model_name or [] if name],
        chat_template=None if settings.chat_template is None else read_template(settings.chat_template),
        tool_format=FORMATS.get(settings.tool_call_parser),
        separate_reasoning=None if settings.reasoning_parser == "auto" else settings.reasoning_parser != "none",
    )
    return Options(
        always_split=settings.split == "always",
        targets=settings.targets(),
        rebalancing=settings.rebalancing(),
        overrides=overrides,
        keys=Keys(settings.api_key or [], settings.admin_key),
        web_pages=_web_page_rules(settings),
        max_in_flight=settings.max_in_flight,
        shutdown_s=settings.shutdown_timeout,
        certificate=settings.ssl_certfile,
        key=settings.ssl_keyfile,
    )


def _web_page_rules(settings: ProxySettings) -> WebPageRules:
    hosts = [ANY] if settings.behind_gateway else settings.allowed_hosts or []  # a gateway may pass on its own name
    own = [host for host in (settings.host, settings.published_host) if host and is_loopback(host)]
    return WebPageRules(settings.allowed_origins or [], [*hosts, *own])


def url_of(listener: socket.socket, settings: ProxySettings) -> str:
    host, port = listener.getsockname()[:2]
    return f"http{'s' * bool(settings.ssl_certfile)}://{join_address('localhost' if host in ANY_HOST else host, port)}"


def read_template(source: str) -> str:
    """`source` is a file's name, or the template itself."""
    text = source
    if "{{" not in source and "{%" not in source:
        try:
            text, _ = webencodings.decode(Path(source).expanduser().read_bytes(), "utf-8", errors="strict")
        except OSError as error:
            raise SetupError(f"Cannot read --chat-template {source!r}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise SetupError(f"--chat-template {source!r} is not UTF-8 text. Save it as UTF-8.") from None
    with contextlib.suppress(ValueError):
        if isinstance(config := json.loads(text), dict):  # tokenizer_config.json, or chat_template.json
            text = config.get("chat_template", {})
            if not isinstance(text, str):
                raise SetupError("--chat-template is JSON, with no chat_template text in it. Give the Jinja itself.")
    if "messages" not in text:
        raise SetupError("--chat-template does not use `messages`, so it is not a chat template.")
    # transformers' `generation` tag only marks text, so for the syntax any block will do in its place.
    plain = (
        text.replace("endgeneration", "endwith").replace("% generation", "% with").replace("%- generation", "%- with")
    )
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"--chat-template has an error on line {error.lineno}: {error.message}") from None
    return text
