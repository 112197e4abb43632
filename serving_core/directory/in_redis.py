"""The directory in Redis. It uses only commands that Redis 7.0 has.

    baton:workers       set      the ids that have reported
    baton:worker:ID     string   that worker's last report, without its keys
    baton:blocks:ID     set      the block keys it holds
    baton:reports:DB    channel  every report, whole
    baton:leader        string   the proxy that moves workers between pools

The index is stored by holder, so that a dead worker's share expires with it; the mirror inverts it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from google.protobuf.message import DecodeError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from serving_core.directory.mirror import HEARTBEAT_S, LIFETIME_S, Mirror
from serving_core.directory.reporter import DirectoryDown
from serving_core.errors import SetupError
from serving_core.messages import baton_pb2 as pb

log = logging.getLogger(__name__)

WORKERS, WORKER, BLOCKS = "baton:workers", "baton:worker:{}", "baton:blocks:{}"
LEADER, _TRIAL = "baton:leader", "baton:trial"
_TIMEOUT_S = 4.0
_LEAD = """
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class RedisDirectory:
    """`publish` is a worker's end, and `follow` a proxy's."""

    def __init__(self, url: str) -> None:
        try:
            # Deadlines are ours: with its own, redis-py can swallow a cancellation on Python 3.11.
            self._redis: Any = Redis.from_url(url, socket_timeout=None, retry=Retry(NoBackoff(), 0))
            self._redis.connection_pool.make_connection()  # which checks the URL's options
            parts = urlsplit(url)
        except (ValueError, TypeError, RedisError) as error:  # its words may quote a part of the password
            raise SetupError(
                f"--redis is not a Redis URL such as redis://HOST:6379 or rediss://:PASSWORD@HOST?ssl_ca_certs=FILE "
                f"({type(error).__name__}). In a password, write a character such as / or # with a % escape."
            ) from None
        for name, file in parse_qsl(parts.query):
            if name in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile") and not Path(file).is_file():
                raise SetupError(f"--redis has {name}={file}, and there is no such file.")
        self.location = parts.netloc.rpartition("@")[2] or parts.path  # without the password
        # Channels, unlike keys, are shared by all of a server's databases.
        self._channel = f"baton:reports:{self._redis.connection_pool.connection_kwargs.get('db', 0)}"

    async def ping(self) -> None:
        async with self._reaching():
            await self._redis.ping()

    async def try_out(self) -> str:
        """Do each kind of thing that a cluster does. Returns the server's version, if it tells."""
        async with self._reaching():
            await self._redis.eval(_LEAD, 1, _TRIAL, "", 1)
            await self._redis.publish(_TRIAL, "")
            with contextlib.suppress(ResponseError):
                return str((await self._redis.info("server"))["redis_version"])
        return ""

    async def registered(self) -> list[pb.WorkerInfo]:
        async with self._reaching():
            ids = sorted(await self._redis.smembers(WORKERS))
            heartbeats = [await self._redis.get(WORKER.format(each.decode())) for each in ids]
            return [pb.Report.FromString(heartbeat).worker for heartbeat in heartbeats if heartbeat]

    async def publish(self, report: pb.Report) -> bool:
        worker_id, lifetime_ms = report.worker.id, int(LIFETIME_S * 1000)
        worker, blocks = WORKER.format(worker_id), BLOCKS.format(worker_id)
        heartbeat = pb.Report(worker=report.worker, load=report.load, sequence=report.sequence)
        async with self._reaching(), self._redis.pipeline(transaction=True) as batch:
            batch.set(worker, heartbeat.SerializeToString(), px=lifetime_ms, get=True)
            batch.sadd(WORKERS, worker_id)
            if report.snapshot:
                batch.unlink(blocks)
            if report.evicted:
                batch.srem(blocks, *report.evicted)
            if report.stored:
                batch.sadd(blocks, *report.stored)
            batch.pexpire(blocks, lifetime_ms)
            if report.leaving:
                batch.unlink(worker, blocks).srem(WORKERS, worker_id)
            batch.publish(self._channel, report.SerializeToString())
            previous = (await batch.execute())[0]
        return report.snapshot or pb.Report.FromString(previous or b"").sequence == report.sequence - 1

    async def follow(self, mirror: Mirror) -> None:
        """Keep `mirror` current until cancelled. Through an outage it stays as it was."""
        down = False
        while True:
            try:
                async with self._reaching() as deadline, self._redis.pubsub() as reports:
                    await reports.subscribe(self._channel)
                    await self._load_all(mirror, deadline, known_too=True)
                    if down:
                        log.warning("The directory is back.")
                    down = False
                    await self._listen(reports, mirror, deadline)
            except DirectoryDown as error:
                if not down:
                    log.warning("The directory is out of reach (%s). Routing from the last known state.", error)
                down = True
                await asyncio.sleep(HEARTBEAT_S / 2)

    async def lead(self, proxy_id: str) -> bool:
        try:
            async with self._reaching():
                return bool(await self._redis.eval(_LEAD, 1, LEADER, proxy_id, int(LIFETIME_S * 1000)))
        except DirectoryDown:
            return False

    async def close(self) -> None:
        await self._redis.aclose()

    async def _listen(self, reports: Any, mirror: Mirror, deadline: asyncio.Timeout) -> None:
        """Any message renews the deadline. When there is none, a ping asks for one, so a dead subscription shows."""
        swept_at = time.monotonic()
        while True:
            if not (message := await reports.get_message(timeout=HEARTBEAT_S)):
                await reports.ping()
                continue
            _renew(deadline)
            if message["type"] == "message":
                report = pb.Report.FromString(message["data"])
                if not mirror.apply(report, time.monotonic()):
                    await self._load(report.worker.id, mirror)
            if time.monotonic() - swept_at > LIFETIME_S:  # which also clears dead workers' ids from the registry
                await self._load_all(mirror, deadline, known_too=False)
                swept_at = time.monotonic()

    async def _load_all(self, mirror: Mirror, deadline: asyncio.Timeout, *, known_too: bool) -> None:
        for worker_id in map(bytes.decode, await self._redis.smembers(WORKERS)):
            if known_too or worker_id not in mirror.workers:
                await self._load(worker_id, mirror)
                _renew(deadline)

    async def _load(self, worker_id: str, mirror: Mirror) -> None:
        async with self._redis.pipeline(transaction=True) as batch:
            heartbeat, keys = await batch.get(WORKER.format(worker_id)).smembers(BLOCKS.format(worker_id)).execute()
        if heartbeat is None:
            await self._redis.srem(WORKERS, worker_id)
            return
        report = pb.Report.FromString(heartbeat)
        report.snapshot = True
        report.stored.extend(keys)
        mirror.apply(report, time.monotonic())

    @contextlib.asynccontextmanager
    async def _reaching(self) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(_TIMEOUT_S) as deadline:
                yield deadline
        except (RedisError, OSError, DecodeError) as error:
            raise DirectoryDown(f"Redis at {self.location}: {str(error).rstrip('.') or 'timed out'}") from error


def _renew(deadline: asyncio.Timeout) -> None:
    deadline.reschedule(asyncio.get_running_loop().time() + _TIMEOUT_S)
