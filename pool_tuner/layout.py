"""One way to use some workers."""

from dataclasses import dataclass
from typing import Literal

from pool_tuner.profile import Sizes
from serving_core.step import Limits


@dataclass(frozen=True)
class Layout:
    """A limit that is None is the profile's."""

    prefill: int = 0
    decode: int = 0
    unified: int = 0
    split: Literal["auto", "always"] = "auto"
    max_batch_tokens: int | None = None
    max_batch_size: int | None = None
    max_mixed_tokens: int | None = None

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
        return " + ".join(f"{count} {role}" for role, count in counts.items() if count)

    def limits(self, role: str, sizes: Sizes) -> Limits:
        budget = self.max_batch_tokens or sizes.batch_tokens
        mixed = self.max_mixed_tokens or (budget if role == "unified" else sizes.mixed_tokens)
        batch_size = self.max_batch_size or sizes.batch_size
        return Limits(sizes.block_size, budget, batch_size, mixed, sizes.waiting, sizes.hold_s)
