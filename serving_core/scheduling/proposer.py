"""What the scheduler asks of anything that drafts tokens."""

from collections.abc import Sequence
from typing import Protocol

from serving_core.request import Request

MAX_DRAFT_TOKENS = 15  # for one request in one step
MAX_DRAFTING_REQUESTS = 8  # in one step. With more, the step would fit no CUDA graph.


class Proposer(Protocol):
    """Guesses requests' next tokens. A wrong guess costs time, and never changes an answer."""

    def propose(self, requests: Sequence[Request], max_drafts: int) -> dict[Request, list[int]]:
        """Up to `max_drafts` tokens in all, for a step that has only these requests' decodes."""
