"""The connection to the Redis primary, wherever a failover has put it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from google.protobuf.message import DecodeError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, RedisError

from serving_core.directory.reporter import DirectoryDown
from serving_core.errors import SetupError

T = TypeVar("T")

TIMEOUT_S = 4.0


class RedisLink:
    """Makes calls to Redis, each with a deadline.

    After any failure it connects to the URL afresh: a primary that has been demoted keeps its connections open, and
    only a new one reaches its successor. In a Redis Cluster it goes on to the node that has the directory's one slot.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self.client = self._new_client()
            self.client.connection_pool.make_connection()  # which checks the URL's options
            parts = urlsplit(url)
        except (ValueError, TypeError, RedisError) as error:  # its message may quote a part of the password
            raise SetupError(
                f"--redis is not a Redis URL such as redis://HOST:6379 or rediss://:PASSWORD@HOST?ssl_ca_certs=FILE "
                f"({type(error).__name__}). In a password, write a character such as / or # with a % escape."
            ) from None
        for name, file in parse_qsl(parts.query):
            if name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") and not Path(file).is_file():
                raise SetupError(f"--redis has {name}={file}, and there is no such file.")
        self.location = parts.netloc.rpartition("@")[2] or parts.path  # without the password
        self.database = self.client.connection_pool.connection_kwargs.get("db", 0)

    async def call(self, action: Callable[[Any], Awaitable[T]]) -> T:
        """Run `action` on a client. Raises `DirectoryDown`."""
        try:
            return await self._call_once(action)
        except DirectoryDown as error:
            if not isinstance(error.__cause__, MovedError):
                raise
        return await self._call_once(action)

    @contextlib.asynccontextmanager
    async def client_with_deadline(self) -> AsyncIterator[tuple[Any, asyncio.Timeout]]:
        """Yield a client and the deadline of the block. Any failure becomes `DirectoryDown`."""
        client = self.client
        try:
            async with asyncio.timeout(TIMEOUT_S) as deadline:
                yield client, deadline
        except (RedisError, OSError, DecodeError) as error:
            if client is self.client:
                self._replace_client(error)
            raise DirectoryDown(f"Redis at {self.location}: {str(error).rstrip('.') or 'timed out'}") from error
        finally:
            if client is not self.client:
                await _close_idle_connections(client)

    async def close(self) -> None:
        await self.client.aclose()

    async def _call_once(self, action: Callable[[Any], Awaitable[T]]) -> T:
        async with self.client_with_deadline() as (client, _):
            return await action(client)

    def _new_client(self) -> Any:
        # Deadlines are ours: with its own, redis-py can swallow a cancellation on Python 3.11.
        return Redis.from_url(self._url, socket_timeout=None, retry=Retry(NoBackoff(), 0))

    def _replace_client(self, error: Exception) -> None:
        self.client = self._new_client()
        if isinstance(error, MovedError):
            options = self.client.connection_pool.connection_kwargs
            options["host"] = error.host or options["host"]  # a cluster may name only the port
            options["port"] = error.port


async def _close_idle_connections(client: Any) -> None:
    """Each call that still uses this client closes its own as it ends."""
    with contextlib.suppress(RedisError, OSError):
        async with asyncio.timeout(TIMEOUT_S):
            await client.connection_pool.disconnect(inuse_connections=False)
