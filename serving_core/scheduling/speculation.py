"""Puts a proposer's draft tokens into steps, and accepts those that were right.

A step that only decodes may also have draft tokens. The model samples after each draft token as if it
were known. Drafts are accepted as far as they equal what was sampled before them, so the answer is
the same as without drafts.
"""

from collections.abc import Iterable, Iterator, Sequence

from serving_core.request import Request, State
from serving_core.sampling import Token
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.kv_cache_manager import KVCacheManager
from serving_core.scheduling.mask_pacer import affordable_drafts
from serving_core.scheduling.outputs import Chunk, next_chunk
from serving_core.scheduling.proposer import Proposer
from serving_core.scheduling.step import Step


class Speculation:
    """The scheduler's dealings with its proposer, if it has one."""

    def __init__(self, proposer: Proposer | None, kv: KVCacheManager, config: SchedulerConfig) -> None:
        self.proposer = proposer
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0
        self._kv = kv
        self._config = config

    def awaits_results(self, steps_in_flight: Iterable[Step]) -> bool:
        """A request's next position is unknown until its drafts have been accepted or rejected.

        A pipeline need not wait, as its next step is made of other requests.
        """
        if not self.proposer or self._config.stages > 1:
            return False
        return any(chunk.num_draft_tokens for step in steps_in_flight for chunk in step.chunks)

    def plan(self, decoding: Sequence[Request], mixed_tokens: int, *, is_ahead: bool) -> dict[Request, Chunk] | None:
        """A chunk for each of the `decoding` requests that gets drafts. None is preempted to make room for them.

        `is_ahead` says that a step is in flight. Returns None if the next must wait for it: drafts follow known tokens.
        """
        if not self.proposer or not decoding:
            return {}
        config = self._config
        max_drafts = min(mixed_tokens, config.max_num_seqs - len(decoding))
        drafts = affordable_drafts(self.proposer.propose(decoding, max_drafts))
        if drafts and is_ahead and config.stages == 1:
            return None
        chunks = {}
        for request, draft_tokens in drafts.items():
            chunk = next_chunk(request, 1, config.block_size)
            if self._kv.grow(request, chunk.end + len(draft_tokens)):
                chunks[request] = chunk.with_drafts(draft_tokens)
        return chunks

    def accept(self, chunk: Chunk, samples: Sequence[Token | None]) -> Iterator[Token]:
        """Yield the sample after each draft that was right. The caller appends it before it asks for the next.

        A rejected draft's KV lies past `num_computed_tokens`, so the next step overwrites it.
        """
        request = chunk.request
        self.num_draft_tokens += chunk.num_draft_tokens
        for draft, token in zip(chunk.tokens[1:], samples, strict=True):
            if request.state is State.DONE or request.tokens[-1] != draft or token is None:
                return
            self.num_accepted_tokens += 1
            yield token
