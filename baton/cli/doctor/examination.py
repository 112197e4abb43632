"""Runs the checks in turn, and prints each finding as it comes."""

import asyncio
from collections.abc import Iterator

from baton.cli.doctor import host
from baton.cli.doctor.findings import Finding
from baton.cli.doctor.links import check_workers, read_directory
from baton.cli.doctor.trials import try_workers
from baton.credentials import read_cluster_auth
from baton.hardware.gpus import count_elsewhere
from baton.settings import ClusterSettings, DoctorSettings
from pool_tuner.report.terminal import make_console, plain
from serving_core.directory.reporter import DirectoryDown
from serving_core.rpc.auth import ClusterAuth

_COLOURS = {"ok": "green", "note": "yellow", "FAIL": "red"}


def examine(scope: DoctorSettings, cluster: ClusterSettings) -> bool:
    """Whether all is well."""
    console, auth, problems = make_console(soft_wrap=True), read_cluster_auth(cluster, serves=False), 0
    with console.status("Checking"):
        for finding in _findings(scope, auth):
            line = console.render_str(plain(f"{finding.grade:<5} {finding.subject}: {finding.text}"))
            line.stylize(_COLOURS[finding.grade], 0, 5)
            console.print(line.append(plain(f"\n      {finding.mend}") if finding.mend else ""))
            problems += finding.grade == "FAIL"
    console.print(f"\n{problems or 'No'} problem{'s' * (problems != 1)}.")
    return not problems


def _findings(scope: DoctorSettings, auth: ClusterAuth) -> Iterator[Finding]:
    gpus, lack = (0, "") if scope.device == "cpu" else count_elsewhere()
    yield from host.check_device(scope.device, gpus, lack)
    yield from host.check_shared_memory(bool(gpus))
    yield (redis := host.check_redis(scope.redis))
    if scope.redis is not None:
        try:
            if redis.grade == "FAIL":
                return
            workers, release = asyncio.run(read_directory(scope.redis, auth))
        except DirectoryDown as error:
            yield Finding("Redis", "FAIL", f"{error}.", "Check that it is steady, and that only Baton writes baton:*.")
            return
        if workers:
            yield from asyncio.run(check_workers(workers, release, auth))
            return
        mend = "Start workers with this --redis, database number included. If they are running, read their logs."
        yield Finding("Workers", "note", "None is registered, so two are tried on this machine.", mend)
    if gpus or scope.device != "cuda":
        yield from try_workers(scope.transport, gpus)
