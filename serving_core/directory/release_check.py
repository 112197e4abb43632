"""A worker's own view of whether the proxies will use it, for its `/health` and its log."""

import asyncio
import contextlib
import logging

from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.mirror import HEARTBEAT_S
from serving_core.directory.release import OTHER_SECRET_FIX, ReleaseRecord
from serving_core.directory.reporter import DirectoryDown
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import ClusterAuth

log = logging.getLogger(__name__)


class ReleaseCheck:
    """Compares a worker with the release in Redis, and restores the release if Redis has lost it."""

    def __init__(self, me: pb.WorkerInfo, url: str, auth: ClusterAuth) -> None:
        self.known = False  # Redis has been asked at least once
        self.mismatch: str | None = None  # what differs, and what to do
        self._me = me
        self._directory = RedisDirectory(url)
        self._record = ReleaseRecord(auth)

    async def run(self) -> None:
        """Check until cancelled. During an outage the last result stands."""
        try:
            while True:
                with contextlib.suppress(DirectoryDown):  # the reporter logs it
                    await self._check()
                await asyncio.sleep(HEARTBEAT_S / 2)
        finally:
            await self._directory.close()

    async def _check(self) -> None:
        await self._directory.share_release(self._record)
        release = self._record.release
        mismatch = None
        if await self._directory.proxies_have_another_secret(self._record):
            mismatch = f"its --cluster-secret is not the proxies'. {OTHER_SECRET_FIX}"
        elif release and (difference := release.mismatch(self._me)):
            mismatch = f"its {difference}. {release.fix()}"
        if mismatch and mismatch != self.mismatch:
            log.warning("%s gets no requests: %s", self._me.id, mismatch)
        self.mismatch = mismatch
        self.known = True
