"""An operator's loading and unloading of an adapter. Each changes the catalog, and waits for the ready workers."""

import asyncio
import contextlib
from collections.abc import Callable

import grpc

from proxy.errors import ApiError
from proxy.routing.workers import Cluster
from serving_core.adapters.names import check_adapter_name
from serving_core.errors import InvalidAdapter
from serving_core.rpc import baton_pb2 as pb

_LOAD_TIMEOUT_S = 60.0  # for one worker to check the files, and again for all to load them
_UNLOAD_TIMEOUT_S = 5.0
_POLL_S = 0.01


async def load_adapter(cluster: Cluster, name: str, path: str) -> pb.AdapterEntry:
    """Returns once every ready worker holds it or has said why not. If none holds it, it is unloaded again."""
    _check_new_name(cluster, name)
    digest = await _inspect(cluster, path)
    before = cluster.adapters.catalog.get(name)
    if before and before.digest not in (b"", digest):
        raise ApiError(409, f"The adapter {name!r} is loaded, with other weights. Unload it first.", "name")
    entry = cluster.put_adapter(name, digest, path)

    def is_settled(state: pb.AdapterState) -> bool:
        return entry in state.catalog and (digest in state.held or name in state.problems)

    await _wait_for_workers(cluster, entry, is_settled, _LOAD_TIMEOUT_S)
    present = cluster.adapters.catalog.get(name)
    if present is None or present.digest != digest:
        raise ApiError(409, f"Another call has changed the adapter {name!r} meanwhile. See /cluster.", "name")
    states = _ready_states(cluster)
    if any(digest in state.held for state in states):
        cluster.events.note("adapter", None, f"The adapter {name} is loaded.")
        return present
    if before and before.digest:
        cluster.put_adapter(name, before.digest, before.path)
    else:
        cluster.put_adapter(name, b"", "")
    problems = [state.problems[name] for state in states if name in state.problems]
    if problems:
        raise ApiError(409, f"No worker could load the adapter {name!r}. {problems[0]}")
    raise ApiError(503, f"No worker has loaded the adapter {name!r} within {_LOAD_TIMEOUT_S:g} s. See /cluster.")


async def unload_adapter(cluster: Cluster, name: str) -> None:
    """The name is gone at once. Requests under way go on, as they name the content."""
    model, _ = cluster.serving()
    if name not in model.adapters:
        raise ApiError(404, f"There is no adapter {name[:200]!r}. See /cluster.", "name")
    entry = cluster.put_adapter(name, b"", "")
    cluster.events.note("adapter", None, f"The adapter {name} is unloaded.")
    await _wait_for_workers(cluster, entry, lambda state: entry in state.catalog, _UNLOAD_TIMEOUT_S)


def _check_new_name(cluster: Cluster, name: str) -> None:
    try:
        check_adapter_name(name)
    except InvalidAdapter as error:
        raise ApiError(400, str(error), "name") from None
    model, _ = cluster.serving()
    if name in model.names:
        raise ApiError(409, f"{name!r} is a name of the base model. Choose another.", "name")


async def _inspect(cluster: Cluster, path: str) -> bytes:
    """The digest of the adapter at `path`, from the first worker that can read it."""
    workers = [worker for worker in cluster.ready() if worker.has_lora_dir]
    if not workers:
        raise ApiError(409, "No worker that is ready has a --lora-dir to load adapters from. Start them with one.")
    errors = []
    for worker in workers:
        message = pb.InspectRequest(worker_id=worker.id, path=path)
        try:
            found: pb.AdapterEntry = await cluster.adapters.stub(worker).Inspect(message, timeout=_LOAD_TIMEOUT_S)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                errors.append(ApiError(400, f"The adapter cannot be used. {error.details()}", "path"))
            else:
                errors.append(ApiError(503, f"Worker {worker.id} did not answer ({error.details()})."))
        else:
            return found.digest
    raise min(errors, key=lambda error: error.status)


async def _wait_for_workers(
    cluster: Cluster, entry: pb.AdapterEntry, is_done: Callable[[pb.AdapterState], bool], timeout_s: float
) -> None:
    """Until all are done, another entry has replaced this one, or the time is up. The others catch up later."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while cluster.adapters.catalog.get(entry.name) == entry and not all(map(is_done, _ready_states(cluster))):
                await asyncio.sleep(_POLL_S)


def _ready_states(cluster: Cluster) -> list[pb.AdapterState]:
    states = (cluster.adapters.state_of(worker.id) for worker in cluster.ready())
    return [state for state in states if state is not None]
