"""One generation, as the scheduler sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal

from serving_core.errors import ContextOverflow, InvalidRequest
from serving_core.kv.block_hash import BlockHasher
from serving_core.kv.block_pool import BlockTable

if TYPE_CHECKING:
    from serving_core.logits.processors import LogitsProcessor
    from serving_core.scheduling.ngram_proposer import NgramIndex

MAX_LOGPROBS = 20
MAX_CHOICES = 128

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    logprobs: int | None = None  # how many alternatives to give beside the chosen token's own
    stop_token_ids: frozenset[int] = frozenset()
    min_p: float = 0.0
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    prompt_logprobs: int | None = None  # as `logprobs`, for each token of the prompt but the first
    choices: int = 1  # answers to the one prompt
    choice: int = 0  # which of them a branch is
    answered: int = 0  # tokens at the prompt's end that are this answer's start. `max_tokens` does not count them.

    def finish_reason(self, token: int, generated: int) -> FinishReason | None:
        """Why a request ends, if it does, at `token`, its `generated`-th."""
        if token in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob), likeliest first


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
    keys: BlockHasher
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
    logits_processor: "LogitsProcessor | None" = None
    prompt_logprobs: list[Token] = field(default_factory=list)  # of prompt tokens, from the second on
    first_tokens: Sequence[int] = ()  # one for each choice, once they are known
    parent: "Request | None" = None
    children: dict[int, "Request"] = field(default_factory=dict)  # by choice
    aborted_choices: set[int] = field(default_factory=set)  # choices
    needs_copy_on_write: bool = False  # its next step starts from a copy of the block in `pinned_blocks`
    ngram_index: "NgramIndex | None" = None
    prompt_len: int = field(init=False)
    cached_tokens: int = field(init=False)  # prompt tokens that this worker has not had to compute

    def __post_init__(self) -> None:
        self.prompt_len = self.cached_tokens = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_schedulable_tokens(self) -> int:
        """Tokens that the next step could take. After the known ones comes the one that is being sampled."""
        if self.num_in_flight_tokens < self.pending:
            return self.pending - self.num_in_flight_tokens
        return int(self.decodes_here and self.generated + 1 < self.sampling.max_tokens)

    @property
    def is_parent(self) -> bool:
        return self.sampling.choices > 1

    @property
    def decodes_here(self) -> bool:
        """Past the prompt, on this worker and as itself."""
        return self.phase is not Phase.PREFILL and not self.is_parent

    @property
    def scoring(self) -> bool:
        return self.sampling.prompt_logprobs is not None and not self.first_tokens

    @property
    def max_cache_hit_tokens(self) -> int:
        """The leading tokens that may be cache hits: those whose logits are not needed here."""
        if self.phase is Phase.DECODE:
            return len(self.tokens)
        return len(self.prompt_logprobs) if self.scoring else len(self.tokens) - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def most_slots(self) -> int:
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
                child = Request(f"{self.id}/{choice}", list(self.tokens), sampling, self.keys.copy(), parent=self)
                child.logits_processor = self.logits_processor and self.logits_processor.fresh()
                child.take_over([token])
                self.children[choice] = child
        return list(self.children.values())


def check_min_tokens(min_tokens: int, max_tokens: int) -> None:
    if min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {min_tokens}, but the answer can have only {max_tokens}.", "min_tokens")


@dataclass(frozen=True)
class Capacity:
    """What one worker can ever serve. The proxy checks it before it answers, and the worker again."""

    vocab_size: int
    max_model_len: int
    slots: int  # KV positions in the pool

    def room(self, prompt_len: int) -> int:
        """The most tokens that can follow a prompt."""
        return min(self.max_model_len, self.slots + 1) - prompt_len

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"Token id {token} is out of range: this model has ids 0 to {self.vocab_size - 1}.", param
                )

    def check_sampling(self, sampling: SamplingParams) -> None:
        self.check_ids(list(sampling.stop_token_ids), "stop_token_ids")
        self.check_ids([token for token, _ in sampling.logit_bias], "logit_bias")
        check_min_tokens(sampling.min_tokens, sampling.max_tokens + sampling.answered)
        if sampling.min_tokens and len(sampling.stop_token_ids) >= self.vocab_size:
            raise InvalidRequest("min_tokens cannot be reached: every token is a stop token.", "min_tokens")

    def check(self, prompt: Sequence[int], max_tokens: int) -> None:
        if not prompt:
            raise InvalidRequest("The prompt is empty. Send at least one token.", "prompt")
        self.check_ids(prompt, "prompt")
        if max_tokens < 1:
            raise InvalidRequest(f"max_tokens is {max_tokens}; it must be at least 1.", "max_tokens")
        room = self.room(len(prompt))
        if max_tokens <= room:
            return
        detail = f"A prompt of {len(prompt)} tokens and an answer of up to {max_tokens} exceed it."
        if self.room(0) < self.max_model_len:
            detail += f" It is set by a worker's KV pool of {self.slots} tokens (--kv-blocks)."
        if room > 0:
            raise ContextOverflow(self.room(0), f"{detail} Shorten the prompt or lower max_tokens.", "max_tokens")
        raise ContextOverflow(self.room(0), f"{detail} Shorten the prompt.", "prompt")
