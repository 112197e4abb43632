"""The checks of running workers, and of the links between them."""

import hmac
from collections.abc import Sequence
from itertools import pairwise

import grpc

from baton.cli.doctor.findings import Finding
from baton.worker.main import describe
from kv_transfer.probe import DEADLINE_S
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.release import Release, ReleaseRecord
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.channels import UNREACHABLE_FIX, Channels

_CALL_S = 5.0
_SLOW = 0.5  # of the time to compute a token's KV, that sending it may take. Beyond that the hand-off hardly pays.


async def read_directory(url: str, auth: ClusterAuth) -> tuple[list[pb.WorkerInfo], Release | None]:
    directory = RedisDirectory(url)
    record = ReleaseRecord(auth)
    try:
        await directory.read_release(record)
        return await directory.registered(), record.release
    finally:
        await directory.close()


async def check_workers(workers: Sequence[pb.WorkerInfo], release: Release | None, auth: ClusterAuth) -> list[Finding]:
    channels, findings, sound = Channels(auth), [], []
    members = [each for each in workers if hmac.compare_digest(each.signature, auth.signature(each.id, each.address))]
    for stranger in (each for each in workers if each not in members):  # whose address anyone could have written
        mend = "Give every worker, proxy and this command the same --cluster-secret."
        findings.append(Finding(stranger.id, "FAIL", "Its --cluster-secret is not the one given here.", mend))
    if release is None:  # no proxy has chosen yet, so the most usual terms stand in
        choices = [Release.founded_by(worker, 0) for worker in members]
        release = min(choices, key=lambda one: sum(bool(one.difference(other)) for other in members), default=None)
    try:
        for worker in members:
            assert release
            findings.append(finding := await _check_worker(worker, release, channels))
            sound += [worker] * (finding.grade == "ok")
        for source, target in _pairs(sound):
            findings.append(await check_link(f"{source.id} -> {target.id}", source, target, channels))
    finally:
        await channels.close()
    if {worker.role for worker in sound} == {"prefill"}:
        text = "No decode worker is there, so the prefill workers serve whole requests."
        findings.append(Finding("Pools", "FAIL", text, "Start one, or read the log of the one that ended."))
    return findings


async def check_link(
    subject: str, source: pb.WorkerInfo, target: pb.WorkerInfo, channels: Channels, *, judge_speed: bool = True
) -> Finding:
    request = pb.MeasureRequest(worker_id=target.id, source=pb.Peer(id=source.id, address=source.address))
    try:
        link = await stubs.ProbeStub(channels.to(target.id, target.address)).Measure(request, timeout=DEADLINE_S)
        load = await _load(source, channels)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Finding(subject, "note", "Not measured, as a KV pool is full.", "Try again when it is quieter.")
        mend = "Workers must reach each other on every TCP port. Check the firewall and --advertise-host."
        mend += " --transport tcp needs the least." * (source.transport != "tcp")
        return Finding(subject, "FAIL", f"No KV crossed over {source.transport}: {error.details()}.", mend)
    bytes_s = link.size_bytes / link.seconds
    reason = f" ({link.reason})" if link.reason else ""
    text = f"{bytes_s / 1e9:.3g} GB/s over {link.transport}{reason}, for {link.size_bytes / 1e6:.3g} MB."
    if judge_speed and source.block_bytes / source.block_size / bytes_s > _SLOW * load.step_time.token_s > 0:
        mend = "Use a faster network, or unified workers; `baton tune --link-gbps` compares them."
        return Finding(subject, "note", f"{text} That is slow beside computing the KV.", mend)
    return Finding(subject, "ok", text)


async def _check_worker(worker: pb.WorkerInfo, release: Release, channels: Channels) -> Finding:
    if difference := release.mismatch(worker):
        return Finding(worker.id, "FAIL", f"Its {difference}.", release.fix())
    try:
        load = await _load(worker, channels)
    except grpc.aio.AioRpcError as error:
        return Finding(worker.id, "FAIL", f"No answer at {worker.address}: {error.details()}.", UNREACHABLE_FIX)
    if load.stalled:
        return Finding(worker.id, "FAIL", "A step has hung.", "Restart it, and check its device.")
    if difference := release.difference(worker):
        return Finding(worker.id, "note", f"It is on standby for release {worker.release}: its {difference}.")
    return Finding(worker.id, "ok", f"At {worker.address}, {describe(worker)}.")


async def _load(worker: pb.WorkerInfo, channels: Channels) -> pb.Load:
    return await stubs.WorkerStub(channels.to(worker.id, worker.address)).GetLoad(
        pb.Peer(id=worker.id), timeout=_CALL_S
    )


def _pairs(workers: Sequence[pb.WorkerInfo]) -> list[tuple[pb.WorkerInfo, pb.WorkerInfo]]:
    """Every worker is in one at least, and there are no more than workers."""
    sources, targets = ([each for each in workers if (each.role == "prefill") is side] for side in (True, False))
    if not sources or not targets:
        return list(pairwise(workers))
    return [(sources[n % len(sources)], targets[n % len(targets)]) for n in range(max(len(sources), len(targets)))]
