"""Which model a proxy serves. It follows the directory's release, and founds or advances that where the rules allow."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence

from proxy.monitoring.worker_events import WorkerEvents
from proxy.processing.served_model import ServedModel
from serving_core.directory.release import Release, ReleaseRecord, founder, successor, terms_of
from serving_core.rpc import baton_pb2 as pb

log = logging.getLogger(__name__)

FetchModel = Callable[[pb.WorkerInfo], Awaitable[ServedModel | None]]  # None: the worker did not answer


class ModelAdoption:
    """The release that workers must match, and its tokenizer and template once a worker has sent them."""

    def __init__(
        self, record: ReleaseRecord, fetch_model: FetchModel, events: WorkerEvents, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the release or the model has changed."""
        self.release: Release | None = None
        self.model: ServedModel | None = None
        self.former: ServedModel | None = None  # of the release before. Its streams may still move among its workers.
        self._record = record
        self._fetch_model = fetch_model
        self._events = events
        self._on_change = on_change

    async def update(self, workers: Sequence[pb.WorkerInfo]) -> None:
        """Found, follow or advance the release. `workers` have the cluster secret, and could take a request now."""
        recorded = self._record.release
        if recorded is None:
            worker = founder(workers) if self._record.may_found else None
            if worker:
                await self._propose(Release.founded_by(worker, time.time()), worker)
            return
        if recorded is not self.release or self.model is None:
            worker = founder([worker for worker in workers if not recorded.difference(worker)])
            model = await self._load(worker) if worker else None
            await self._serve(recorded, model)
        worker = successor(recorded, workers)
        if worker:
            await self._propose(recorded.followed_by(worker), worker)

    async def close(self) -> None:
        if self.model:
            await self.model.grammar_checker.close()

    async def _propose(self, release: Release, worker: pb.WorkerInfo) -> None:
        """Record the release once the worker has sent its model, unless another proxy has decided meanwhile."""
        before = self._record.release
        model = await self._load(worker)
        if model and self._record.release is before:
            self._record.propose(release)
            await self._serve(release, model)

    async def _load(self, worker: pb.WorkerInfo) -> ServedModel | None:
        if self.model and terms_of(self.model.info) == terms_of(worker):
            return self.model
        return await self._fetch_model(worker)

    async def _serve(self, release: Release, model: ServedModel | None) -> None:
        """With no `model`, the present one stays if it is of that release. Otherwise nothing is served for now."""
        present = self.model
        if model is None and present and not release.difference(present.info):
            model = present
        if release is self.release and model is present:
            return
        self.release = release
        self.model = model
        if present and model is not present:
            self.former = present
        self._on_change()
        if model and model is not present:
            self._announce(release, model)
        if present and model is not present:
            await present.grammar_checker.close()

    def _announce(self, release: Release, model: ServedModel) -> None:
        label = f", release {release.label}" if release.label else ""
        self._events.note("release", None, f"Serving {model.info.model}{label}.")
        if model.info.random_weights:
            log.warning("%s has random weights (--load-format dummy), so every answer is noise.", model.info.model)
