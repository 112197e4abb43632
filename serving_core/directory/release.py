"""Which weights and flags the cluster serves: its release. Only a new label can change that.

A release's terms are the fingerprint and transport that its workers must share. The first worker
that a proxy meets founds the release. From then on a worker is one of three things:

    same terms                          it serves, whatever its label
    other terms, and an unused label    it is on standby, until `successor` chooses it
    other terms otherwise               it is mismatched

Redis holds the release, and every proxy and worker keeps a copy, so the release lasts as long as
any one of them does.
"""

import asyncio
import hmac
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from serving_core import fingerprint
from serving_core.errors import SetupError
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.auth import OPEN, ClusterAuth
from serving_core.rpc.convert import transport_family

OTHER_SECRET_FIX = "Give every worker and proxy the same --cluster-secret."

_MAX_LABELS = 1000
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+:/@-]{0,127}")


def check_label(label: str) -> None:
    if not _LABEL.fullmatch(label):
        raise SetupError(
            f"--release is {label[:200]!r}. Give up to 128 letters, digits and any of ._+:/@- such as v2 or 2026-03-01."
        )


def terms_of(worker: pb.WorkerInfo) -> dict[str, str]:
    """What workers must share to serve together."""
    return {**worker.fingerprint, "transport": transport_family(worker.transport)}


@dataclass(frozen=True)
class Release:
    """The terms that a worker needs to get requests, and the labels that have been used."""

    terms: Mapping[str, str]
    labels: Sequence[str]  # oldest first
    founded_at: float  # Unix time of the first release, from which this one descends
    generation: int = 0

    @classmethod
    def founded_by(cls, worker: pb.WorkerInfo, now: float) -> "Release":
        return cls(terms_of(worker), [worker.release] if worker.release else [], now)

    @property
    def label(self) -> str | None:
        return self.labels[-1] if self.labels else None

    def followed_by(self, worker: pb.WorkerInfo) -> "Release":
        labels = [*self.labels, worker.release][-_MAX_LABELS:]
        return replace(self, terms=terms_of(worker), labels=labels, generation=self.generation + 1)

    def difference(self, worker: pb.WorkerInfo) -> str | None:
        return fingerprint.mismatch(self.terms, terms_of(worker))

    def is_new(self, label: str) -> bool:
        return bool(label) and label not in self.labels

    def mismatch(self, worker: pb.WorkerInfo) -> str | None:
        """How the worker differs, unless it does so on purpose."""
        return None if self.is_new(worker.release) else self.difference(worker)

    def fix(self) -> str:
        """What to do about a mismatched worker."""
        labels = (f"v{number}" for number in itertools.count(max(2, len(self.labels) + 1)))
        unused = next(filter(self.is_new, labels))
        return (
            "Start it with the cluster's model, flags and version of Baton. To change those on purpose, start all "
            f"workers with a new label: --release {unused} (compose: BATON_RELEASE={unused}; Helm: "
            f"flags.release={unused})."
        )

    def encode(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()


def founder(workers: Sequence[pb.WorkerInfo]) -> pb.WorkerInfo | None:
    """The worker to found a release: the first that can decode, or else the first."""
    return min(workers, key=lambda worker: worker.role == "prefill", default=None)


def successor(release: Release, workers: Sequence[pb.WorkerInfo]) -> pb.WorkerInfo | None:
    """A worker of the release that should serve next, among those that could take a request now.

    A new release waits until it has as many decoding workers as the present one, so a rollout keeps half its capacity.
    """
    serving = [worker for worker in workers if not release.difference(worker)]
    labelled = [worker for worker in workers if release.is_new(worker.release)]
    for worker in labelled:
        if not release.difference(worker):
            # Nothing changes, but the label must count as used. Otherwise a stray worker with this
            # label and other terms would pass for a new release.
            return worker
    for worker in sorted(labelled, key=lambda worker: worker.role == "prefill"):
        alike = [other for other in labelled if terms_of(other) == terms_of(worker)]
        if not serving or _count_decoders(alike) >= max(1, _count_decoders(serving)):
            return worker
    return None


def _count_decoders(workers: Sequence[pb.WorkerInfo]) -> int:
    return sum(worker.role != "prefill" for worker in workers)


class ReleaseRecord:
    """One process's copy of the release. Copies agree in whatever order they are merged."""

    def __init__(self, auth: ClusterAuth = OPEN) -> None:
        self.release: Release | None = None
        self.changed = asyncio.Event()  # by this process; whoever passes the release on clears it
        # False while another process may still bring back a release that Redis has lost.
        self.may_found = True
        self.secret_tag = auth.signature("release", "").hex()[:16]
        self._auth = auth

    def propose(self, release: Release) -> None:
        self._merge(release)
        self.changed.set()

    def read(self, stored: bytes) -> None:
        """Merge what `write` gave in another process, if the cluster secret has signed it."""
        signature, _, encoded = stored.partition(b" ")
        if not hmac.compare_digest(signature, self._sign(encoded)):
            return
        try:
            fields = json.loads(encoded)
            terms = dict(fields["terms"])
            release = Release(terms, list(fields["labels"]), float(fields["founded_at"]), int(fields["generation"]))
        except (ValueError, TypeError, KeyError):
            return
        self._merge(release)

    def write(self) -> bytes:
        """Empty if there is no release."""
        if self.release is None:
            return b""
        encoded = self.release.encode()
        return self._sign(encoded) + b" " + encoded

    def _merge(self, other: Release) -> None:
        if self.release is None or _precedence(other) > _precedence(self.release):
            self.release = other

    def _sign(self, encoded: bytes) -> bytes:
        return self._auth.signature("release", encoded.hex()).hex().encode()


def _precedence(release: Release) -> tuple[float, int, bytes]:
    """Of two releases, the one that was founded first wins: the other was founded unaware of it.

    If they descend from the same one, the later generation wins.
    """
    return -release.founded_at, release.generation, release.encode()
