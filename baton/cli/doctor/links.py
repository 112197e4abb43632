"""The checks of running workers, and of the links between them."""

import hmac
from collections.abc import Sequence
from itertools import pairwise

import grpc

from baton.cli.doctor.findings import Finding
from baton.worker.summary import summarize_worker
from kv_transfer.probe import DEADLINE_S
from serving_core.directory.in_redis import RedisDirectory
from serving_core.directory.release import Release, ReleaseRecord
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.auth import ClusterAuth
from serving_core.rpc.channels import UNREACHABLE_FIX, Channels

_CALL_TIMEOUT_S = 5.0
# The share of the time to compute a token's KV that sending it may take. Beyond that a hand-off hardly pays.
_MAX_SEND_SHARE = 0.5


async def read_directory(url: str, auth: ClusterAuth) -> tuple[list[pb.WorkerInfo], Release | None]:
    directory = RedisDirectory(url)
    record = ReleaseRecord(auth)
    try:
        await directory.read_release(record)
        return await directory.registered(), record.release
    finally:
        await directory.close()


async def check_workers(workers: Sequence[pb.WorkerInfo], release: Release | None, auth: ClusterAuth) -> list[Finding]:
    """Check each worker, and then the links between those that are healthy."""
    findings = []
    members = []
    for worker in workers:
        if hmac.compare_digest(worker.signature, auth.signature(worker.id, worker.address)):
            members.append(worker)
        else:  # anyone could have written its address, so it is not dialled
            fix = "Give every worker, proxy and this command the same --cluster-secret."
            findings.append(Finding(worker.id, "FAIL", "Its --cluster-secret is not the one given here.", fix))
    if not members:
        return findings
    if release is None:  # no proxy has adopted one yet
        release = _most_common_release(members)

    healthy = []
    channels = Channels(auth)
    try:
        for worker in members:
            finding = await _check_worker(worker, release, channels)
            findings.append(finding)
            if finding.grade == "ok":
                healthy.append(worker)
        for source, target in _pairs_to_measure(healthy):
            findings.append(await check_link(f"{source.id} -> {target.id}", source, target, channels))
    finally:
        await channels.close()

    if {worker.role for worker in healthy} == {"prefill"}:
        text = "No decode worker is there, so the prefill workers serve whole requests."
        findings.append(Finding("Pools", "FAIL", text, "Start one, or read the log of the one that ended."))
    return findings


async def check_link(
    subject: str, source: pb.WorkerInfo, target: pb.WorkerInfo, channels: Channels, *, check_speed: bool = True
) -> Finding:
    """Have `target` fetch some KV from `source`, and report the bandwidth."""
    request = pb.MeasureRequest(worker_id=target.id, source=pb.Peer(id=source.id, address=source.address))
    try:
        probe = stubs.ProbeStub(channels.to(target.id, target.address))
        link = await probe.Measure(request, timeout=DEADLINE_S)
        load = await _get_load(source, channels)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Finding(subject, "note", "Not measured, as a KV pool is full.", "Try again when it is quieter.")
        fix = "Workers must reach each other on every TCP port. Check the firewall and --advertise-host."
        if source.transport != "tcp":
            fix += " --transport tcp needs the least."
        return Finding(subject, "FAIL", f"No KV crossed over {source.transport}: {error.details()}.", fix)

    bytes_per_s = link.size_bytes / link.seconds
    reason = f" ({link.reason})" if link.reason else ""
    text = f"{bytes_per_s / 1e9:.3g} GB/s over {link.transport}{reason}, for {link.size_bytes / 1e6:.3g} MB."
    if check_speed and _is_slow(bytes_per_s, source, load):
        fix = "Use a faster network, or unified workers; `baton tune --link-gbps` compares them."
        return Finding(subject, "note", f"{text} That is slow beside computing the KV.", fix)
    return Finding(subject, "ok", text)


def _is_slow(bytes_per_s: float, source: pb.WorkerInfo, load: pb.Load) -> bool:
    send_token_s = source.block_bytes / source.block_size / bytes_per_s
    compute_token_s = load.step_time.token_s  # 0 until the worker has timed a step
    return compute_token_s > 0 and send_token_s > _MAX_SEND_SHARE * compute_token_s


def _most_common_release(workers: Sequence[pb.WorkerInfo]) -> Release:
    def count_differing(release: Release) -> int:
        return sum(1 for worker in workers if release.difference(worker))

    return min((Release.founded_by(worker, 0) for worker in workers), key=count_differing)


async def _check_worker(worker: pb.WorkerInfo, release: Release, channels: Channels) -> Finding:
    mismatch = release.mismatch(worker)
    if mismatch:
        return Finding(worker.id, "FAIL", f"Its {mismatch}.", release.fix())
    try:
        load = await _get_load(worker, channels)
    except grpc.aio.AioRpcError as error:
        return Finding(worker.id, "FAIL", f"No answer at {worker.address}: {error.details()}.", UNREACHABLE_FIX)
    if load.stalled:
        return Finding(worker.id, "FAIL", "A step has hung.", "Restart it, and check its device.")
    difference = release.difference(worker)
    if difference:
        return Finding(worker.id, "note", f"It is on standby for release {worker.release}: its {difference}.")
    return Finding(worker.id, "ok", f"At {worker.address}, {summarize_worker(worker)}.")


async def _get_load(worker: pb.WorkerInfo, channels: Channels) -> pb.Load:
    stub = stubs.WorkerStub(channels.to(worker.id, worker.address))
    return await stub.GetLoad(pb.Peer(id=worker.id), timeout=_CALL_TIMEOUT_S)


def _pairs_to_measure(workers: Sequence[pb.WorkerInfo]) -> list[tuple[pb.WorkerInfo, pb.WorkerInfo]]:
    """Every worker is in at least one pair, and there are no more pairs than workers."""
    sources = [worker for worker in workers if worker.role == "prefill"]
    targets = [worker for worker in workers if worker.role != "prefill"]
    if not sources or not targets:
        return list(pairwise(workers))
    num_pairs = max(len(sources), len(targets))
    return [(sources[index % len(sources)], targets[index % len(targets)]) for index in range(num_pairs)]
