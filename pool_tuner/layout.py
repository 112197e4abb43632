"""One way to use some workers."""

from dataclasses import dataclass
from typing import Literal

from pool_tuner.profiling.profile import Profile
from serving_core.scheduling.config import SchedulerConfig
from serving_core.sharding import ParallelConfig


@dataclass(frozen=True)
class Layout:
    """A limit or a degree that is None is the profile's."""

    prefill: int = 0
    decode: int = 0
    unified: int = 0
    split: Literal["auto", "always"] = "auto"
    max_batch_tokens: int | None = None
    max_batch_size: int | None = None
    max_mixed_tokens: int | None = None
    prefill_degree: ParallelConfig | None = None
    decode_degree: ParallelConfig | None = None  # of unified workers too

    def worker_profile(self, role: str, profile: Profile) -> Profile:
        return profile.at(self.prefill_degree if role == "prefill" else self.decode_degree)

    def devices(self, profile: Profile) -> int:
        counts = {"prefill": self.prefill, "decode": self.decode + self.unified}
        return sum(count * self.worker_profile(role, profile).degree.ranks for role, count in counts.items())

    @property
    def roles(self) -> list[str]:
        return ["prefill"] * self.prefill + ["decode"] * self.decode + ["unified"] * self.unified

    @property
    def family(self) -> Literal["split", "unified", "mixed"]:
        return "unified" if not self.prefill else "mixed" if self.unified else "split"

    @property
    def is_plain_ratio(self) -> bool:
        return self == Layout(self.prefill, self.decode, 0, "always")

    @property
    def name(self) -> str:
        counts = {"prefill": self.prefill, "decode": self.decode, "unified": self.unified}
        return " + ".join(f"{count} {role}{self._label(role)}" for role, count in counts.items() if count)

    def scheduler_config(self, role: str, profile: Profile) -> SchedulerConfig:
        sizes = (worker := self.worker_profile(role, profile)).sizes
        budget = self.max_batch_tokens or sizes.batch_tokens
        mixed = self.max_mixed_tokens or (budget if role == "unified" else sizes.mixed_tokens)
        batch_size = self.max_batch_size or sizes.batch_size
        paced = role == "unified" and not self.max_mixed_tokens
        return SchedulerConfig(
            sizes.block_size, budget, batch_size, mixed, sizes.waiting, sizes.hold_s, worker.pp, paced
        )

    def _label(self, role: str) -> str:
        degree = self.prefill_degree if role == "prefill" else self.decode_degree
        return f" (TP {degree.tp}, PP {degree.pp})" if degree else ""
