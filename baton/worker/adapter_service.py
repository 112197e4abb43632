"""Keeps a worker's slots filled with the adapters of the cluster's catalog, and tells the proxies what they hold."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from model_engine.lora.adapter import Adapter
from model_engine.lora.files import AdapterFolder
from serving_core.adapters.catalog import AdapterCatalog
from serving_core.adapters.slots import AdapterSlots
from serving_core.errors import InvalidAdapter
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.channels import Context, check_identity

log = logging.getLogger(__name__)

_POLL_S = 0.25  # for a slot to come free
_REREAD_S = 10.0  # files that were missing or different may be on their way
_NO_DIR = "This worker has no --lora-dir."
_NEW_LABEL = "To serve its own, start the workers with a new --release label."
_REPLACED = f"It serves loaded weights in place of those in its --lora-modules. Unload those first. {_NEW_LABEL}"


class Source(NamedTuple):
    """Where an adapter's files are, and what they must hold."""

    folder: AdapterFolder
    digest: bytes


class _Failure(NamedTuple):
    reason: str
    retry_at: float


@dataclass(frozen=True)
class AdapterLoader:
    """A worker's adapter files, and the way from them into its slots. Both functions block."""

    modules: Mapping[str, Source]  # from --lora-modules, by name
    root: Path | None  # --lora-dir
    read: Callable[[AdapterFolder], Adapter]
    write: Callable[[int, Adapter], None]  # into a slot, on every rank


class AdapterService:
    """The gRPC service `Adapters` of baton.proto. Steps go on while an adapter is loaded."""

    def __init__(self, me: pb.WorkerInfo, slots: AdapterSlots, loader: AdapterLoader) -> None:
        self._me = me
        self._slots = slots
        self._loader = loader
        self._catalog = AdapterCatalog()
        self._failures: dict[Source, _Failure] = {}
        self._catalog_changed = asyncio.Event()
        self._state_changed = asyncio.Event()  # replaced each time that it is set
        self._thread = ThreadPoolExecutor(1, "adapters")  # one, so that few adapters are in host memory at once

    async def Watch(self, peer: pb.Peer, context: Context) -> None:
        await check_identity(self._me, peer.id, context)
        while True:
            changed = self._state_changed
            await context.write(self._state())
            await changed.wait()

    async def Merge(self, message: pb.MergeRequest, context: Context) -> pb.Nothing:
        await check_identity(self._me, message.worker_id, context)
        if self._catalog.merge(message.catalog):
            self._failures.clear()
            self._catalog_changed.set()
            self._announce()
        return pb.Nothing()

    async def Inspect(self, message: pb.InspectRequest, context: Context) -> pb.AdapterEntry:
        await check_identity(self._me, message.worker_id, context)
        if self._loader.root is None:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _NO_DIR)
        try:
            adapter = await self._read(AdapterFolder(Path(message.path), self._loader.root))
        except InvalidAdapter as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        return pb.AdapterEntry(digest=adapter.digest)

    async def run(self) -> None:
        """Follow the catalog until cancelled."""
        while True:
            self._catalog_changed.clear()
            await self.load_missing()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S if self._failures else None):
                    await self._catalog_changed.wait()

    async def load_missing(self) -> None:
        for name, source in self._wanted().items():
            failure = self._failures.get(source)
            if source.digest in self._slots.digests:
                self._failures.pop(source, None)
            elif failure is None or failure.retry_at <= time.monotonic():
                await self._load(name, source)

    async def _load(self, name: str, source: Source) -> None:
        if not self._slots.has_room(self._wanted_digests()):
            reason = (
                f"All {self._slots.count} slots (--max-loras) are taken. Unload an adapter, and let its requests end."
            )
            self._fail(name, source, _Failure(reason, retry_at=0.0))
            return
        try:
            adapter = await self._read(source.folder)
            if adapter.digest != source.digest:
                raise InvalidAdapter(f"The files in {source.folder.path} differ from those that were first loaded.")
        except InvalidAdapter as error:
            self._fail(name, source, _Failure(str(error), time.monotonic() + _REREAD_S))
            return

        kept = self._wanted_digests()
        if source.digest not in kept or not self._slots.has_room(kept):  # the catalog or a request came between
            self._catalog_changed.set()
            return
        slot = self._slots.vacate(kept)
        self._announce()
        await asyncio.get_running_loop().run_in_executor(self._thread, self._loader.write, slot, adapter)
        self._slots.fill(slot, source.digest)
        self._failures.pop(source, None)
        self._announce()
        log.info("%s holds the adapter %s (%s).", self._me.id, name, source.digest.hex()[:12])

    async def _read(self, folder: AdapterFolder) -> Adapter:
        """Raises only `InvalidAdapter`. Any other error would end this worker, and again after each restart."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._loader.read, folder)
        except InvalidAdapter:
            raise
        except Exception as error:
            raise InvalidAdapter(f"Cannot read {folder.path}: {error!r:.200}.") from error

    def _fail(self, name: str, source: Source, failure: _Failure) -> None:
        before = self._failures.get(source)
        self._failures[source] = failure
        if before is None or before.reason != failure.reason:
            log.warning("%s cannot load the adapter %s. %s", self._me.id, name, failure.reason)
            self._announce()

    def _wanted(self) -> dict[str, Source]:
        """What the slots should hold, by name. A module that differs from the catalog's may be the next release's."""
        wanted = {}
        for name, source in self._loader.modules.items():
            entry = self._catalog.get(name)
            if entry is None or (entry.digest and not entry.path) or entry.digest == source.digest:
                wanted[name] = source
        for entry in self._catalog.loaded():
            if entry.path and self._loader.root and entry.name not in wanted:
                wanted[entry.name] = Source(AdapterFolder(Path(entry.path), self._loader.root), entry.digest)
        return wanted

    def _wanted_digests(self) -> set[bytes]:
        return {source.digest for source in self._wanted().values()}

    def _state(self) -> pb.AdapterState:
        return pb.AdapterState(
            catalog=self._catalog.entries(),
            held=self._slots.digests,
            modules={name: source.digest for name, source in self._loader.modules.items()},
            problems=self._problems(),
        )

    def _problems(self) -> dict[str, str]:
        """Why this worker does not serve a name, or not its own module. One that is still being loaded is left out."""
        problems = {}
        wanted = self._wanted()
        for entry in self._catalog.entries():
            is_module = entry.name in self._loader.modules
            source = wanted.get(entry.name)
            if entry.digest in self._slots.digests:
                if is_module and entry.path and self._loader.modules[entry.name].digest != entry.digest:
                    problems[entry.name] = _REPLACED
            elif source and source.digest == entry.digest:
                if source in self._failures:
                    problems[entry.name] = self._failures[source].reason
            elif not entry.digest:
                if is_module:
                    problems[entry.name] = f"It is in this worker's --lora-modules, but was unloaded. {_NEW_LABEL}"
            elif entry.path:
                problems[entry.name] = _NO_DIR
            elif is_module:
                problems[entry.name] = f"This worker's --lora-modules has other weights by that name. {_NEW_LABEL}"
            else:
                problems[entry.name] = "It is not in this worker's --lora-modules."
        return problems

    def _announce(self) -> None:
        self._state_changed.set()
        self._state_changed = asyncio.Event()
