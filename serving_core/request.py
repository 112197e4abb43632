"""One generation, as the scheduler sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from serving_core.kv.block_hash import BlockHasher
from serving_core.kv.block_pool import BlockTable
from serving_core.logits.processors import LogitsProcessor
from serving_core.sampling import SamplingParams, Token


class Phase(Enum):
    """Which part of a request this worker does."""

    WHOLE = auto()
    PREFILL = auto()  # compute the prompt, sample one token, and hold the blocks for a peer
    DECODE = auto()  # reserve blocks for a peer's KV, and go on from there


class State(Enum):
    NEW = auto()
    WAITING = auto()  # holds no blocks
    RECEIVING = auto()  # a transfer may be writing to its blocks
    RUNNING = auto()
    HELD = auto()  # finished here; its blocks wait for a peer
    DONE = auto()


@dataclass(eq=False)
class Request:
    """`num_computed_tokens` chases `len(tokens)`. When it catches up, a token is sampled and the chase goes on."""

    id: str
    tokens: list[int]  # the prompt, then the answer so far
    sampling: SamplingParams
    block_hasher: BlockHasher
    phase: Phase = Phase.WHOLE
    state: State = State.NEW
    block_table: BlockTable = field(default_factory=BlockTable)
    pinned_blocks: BlockTable = field(
        default_factory=BlockTable
    )  # blocks that are not its own, but that its next step reads
    num_computed_tokens: int = 0  # leading tokens whose KV is in `block_table`
    num_in_flight_tokens: int = 0  # the tokens after those that are in steps under way
    num_computed_before_loss: int = 0  # the most that had been computed when KV was lost
    recomputed_tokens: int = 0
    origin: str = ""
    tpot_s: float = math.inf  # the target for the gap between its tokens
    logits_processor: LogitsProcessor | None = None
    prompt_logprobs: list[Token] = field(default_factory=list)  # of prompt tokens, from the second on
    first_tokens: Sequence[int] = ()  # one for each choice, once they are known
    parent: "Request | None" = None
    children: dict[int, "Request"] = field(default_factory=dict)  # by choice
    aborted_choices: set[int] = field(default_factory=set)  # choices
    needs_copy_on_write: bool = False  # its next step starts from a copy of the block in `pinned_blocks`
    prompt_len: int = field(init=False)
    cached_tokens: int = field(init=False)  # prompt tokens that this worker has not had to compute

    def __post_init__(self) -> None:
        self.prompt_len = self.cached_tokens = len(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_schedulable_tokens(self) -> int:
        """Tokens that the next step could take. After the known ones comes the one that is being sampled."""
        if self.num_in_flight_tokens < self.num_uncomputed_tokens:
            return self.num_uncomputed_tokens - self.num_in_flight_tokens
        return int(self.decodes_here and self.num_output_tokens + 1 < self.sampling.max_tokens)

    @property
    def is_parent(self) -> bool:
        return self.sampling.choices > 1

    @property
    def decodes_here(self) -> bool:
        """Past the prompt, on this worker and as itself."""
        return self.phase is not Phase.PREFILL and not self.is_parent

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.first_tokens

    @property
    def max_cache_hit_tokens(self) -> int:
        """The leading tokens that may be cache hits: those whose logits are not needed here."""
        if self.phase is Phase.DECODE:
            return len(self.tokens)
        return len(self.prompt_logprobs) if self.needs_prompt_logprobs else len(self.tokens) - 1

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def max_slots(self) -> int:
        """The KV positions it can come to need on this worker. The last token's KV is never computed."""
        return self.prompt_len + (self.sampling.max_tokens - 1 if self.decodes_here else 0)

    def extend(self, sampled: Sequence[int]) -> None:
        """Take a token for each choice."""
        self.first_tokens = self.first_tokens or sampled
        if not self.is_parent:
            self.tokens += sampled

    def take_over(self, first_tokens: Sequence[int]) -> None:
        """From a prefill worker, with the tokens that it got as far as sampling."""
        self.phase, self.num_computed_before_loss = Phase.WHOLE, self.prompt_len
        self.extend(first_tokens)

    def fork(self) -> list["Request"]:
        """Make a stem's branches: one for each choice that its first token did not end."""
        for choice, token in enumerate(self.first_tokens):
            if choice not in self.aborted_choices and not self.sampling.finish_reason(token, 1):
                sampling = replace(self.sampling, choices=1, choice=choice)
                child = Request(
                    f"{self.id}/{choice}", list(self.tokens), sampling, self.block_hasher.copy(), parent=self
                )
                child.logits_processor = self.logits_processor and self.logits_processor.for_child()
                child.take_over([token])
                self.children[choice] = child
        return list(self.children.values())
