"""`baton bench`."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator

import uvloop

from baton.cli.tuning.files import check_outputs, read_recipe
from baton.cli.tuning.runs import Result, WorkloadRunner, run_and_report
from baton.cli.tuning.settings import EndpointSettings, RunSettings, WorkloadSettings
from baton.credentials import check_authority, check_key
from baton.settings import ClientSettings, TargetSettings
from pool_tuner.bench.client import Client
from pool_tuner.bench.endpoint import Endpoint, connect
from pool_tuner.bench.load import Played, play
from pool_tuner.report.results import Outcome
from pool_tuner.workloads.scenarios import make_workload
from pool_tuner.workloads.workload import Workload
from serving_core.errors import SetupError


def run_bench(
    to: ClientSettings, where: EndpointSettings, load: WorkloadSettings, aim: TargetSettings, how: RunSettings
) -> None:
    check_outputs([how.json], [load.trace])
    recipe, key = read_recipe(load), to.api_key[0] if to.api_key else to.admin_key
    if key:
        check_key(key, "The key")
    tls = check_authority(to.ssl_ca, "--ssl-ca") if to.ssl_ca else None
    with sending_to(Endpoint(to.url, key, tls, where.model, where.api, where.request_timeout)) as (runner, room):
        workload, left_out = make_workload(recipe, where.max_model_len or room)
        figures = run_and_report(runner, workload, recipe, left_out, aim.targets(), how)
    if not figures["completed"]:
        raise SetupError("Every request failed.")


@contextlib.contextmanager
def sending_to(endpoint: Endpoint) -> Iterator[tuple[WorkloadRunner, int | None]]:
    """A runner for that server, and its model's context length if it tells."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        stack = contextlib.AsyncExitStack()
        client, room = loop.run(stack.enter_async_context(connect(endpoint)))
        try:
            yield functools.partial(_play, loop, client), room
        finally:
            loop.run(stack.aclose())


def _play(loop: asyncio.Runner, client: Client, workload: Workload, watch: Callable[[Outcome], object]) -> Result:
    played = Played()
    notes = []
    interrupted = False
    try:
        loop.run(play(client, workload, watch, into=played))
    except KeyboardInterrupt:
        if not played.outcomes:
            raise
        interrupted = True
        notes.append(f"Stopped by Ctrl-C, when {len(played.outcomes):,} of {workload.requests:,} requests had ended.")
        if unfinished := played.sent - len(played.outcomes):
            notes[0] += f" The {unfinished:,} under way are left out, so the latencies may be too low."
    if not client.dialect.ids:
        notes.append(f"Prompts went to {client.dialect.route} as words, so their lengths in tokens are approximate.")
    if played.short:
        notes.append(f"{played.short:,} answers were shorter than asked: the server does not honour ignore_eos.")
    if played.late:
        notes.append(f"{played.late:,} requests left late, as the load generator was short of CPU.")
    return Result(played.run, notes, {"model_id": client.model}, interrupted)
