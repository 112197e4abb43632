"""The latency targets that routing, monitoring and sizing all plan for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SLO:
    """A request meets its service-level objective if its TTFT and its TPOT are both within these."""

    ttft_s: float = 2.0
    tpot_s: float = 0.15
