"""`baton proxy`, and the options of a proxy as its settings give them."""

import logging
import socket

from baton.credentials import check_proxy_settings, read_cluster_auth
from baton.launch.chat_template import read_template
from baton.launch.process import cancel_on_stop_signals
from baton.launch.task_stack import TaskStack
from baton.settings import ClusterSettings, ProxySettings
from proxy.http.auth import Keys
from proxy.processing.served_model import ModelOverrides
from proxy.processing.tool_parser import FORMATS
from proxy.server import Options, Proxy
from serving_core.directory.in_redis import RedisDirectory
from serving_core.rpc.auth import is_loopback
from serving_core.rpc.sockets import ANY_HOST, join_address, listen
from serving_core.telemetry.tracing import Tracer
from serving_core.web_pages import ANY, WebPageRules

log = logging.getLogger(__name__)


async def run_proxy(redis: str, settings: ProxySettings, cluster: ClusterSettings, tracer: Tracer) -> None:
    """Run a proxy over the workers that are registered in this Redis, until it is stopped."""
    options = proxy_options(settings)
    auth = read_cluster_auth(cluster, serves=False)
    listener = listen(settings.host, settings.port)
    directory = RedisDirectory(redis)
    stop_now = cancel_on_stop_signals()
    async with TaskStack() as tasks:
        tasks.push_async_callback(directory.close)
        tasks.start(Proxy(listener, directory, options, auth, tracer).run(stop_now))
        url = url_of(listener, settings)
        log.info("The proxy listens at %s, with the workers in Redis at %s", url, directory.location)
        await tasks.watch()


def proxy_options(settings: ProxySettings) -> Options:
    check_proxy_settings(settings)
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
    own_hosts = [host for host in (settings.host, settings.published_host) if host and is_loopback(host)]
    return WebPageRules(settings.allowed_origins or [], [*hosts, *own_hosts])


def url_of(listener: socket.socket, settings: ProxySettings) -> str:
    host, port = listener.getsockname()[:2]
    if host in ANY_HOST:
        host = "localhost"
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://{join_address(host, port)}"
