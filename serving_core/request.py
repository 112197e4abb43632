"""One generation, as the scheduler sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from serving_core.block_keys import KeyChain
from serving_core.block_pool import Lease
from serving_core.errors import InvalidRequest

MAX_LOGPROBS = 20

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    seed: int = 0  # unsigned, 64 bits
    logprobs: int | None = None  # how many alternatives to give beside the chosen token's own
    stop_token_ids: frozenset[int] = frozenset()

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


class Part(Enum):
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
    """`computed` chases `len(tokens)`. When it catches up, a token is sampled and the chase goes on."""

    id: str
    tokens: list[int]  # the prompt, then the answer so far
    sampling: Sampling
    keys: KeyChain
    part: Part = Part.WHOLE
    state: State = State.NEW
    lease: Lease = field(default_factory=Lease)
    retired: Lease = field(default_factory=Lease)  # blocks it has left for their twins, which a step still reads
    computed: int = 0  # leading tokens whose KV is in `lease`
    stepping: int = 0  # the tokens after those that are in steps under way
    computed_before: int = 0  # the most that had been computed when KV was lost
    recomputed_tokens: int = 0
    prompt_len: int = field(init=False)
    cached_tokens: int = field(init=False)  # prompt tokens that this worker has not had to compute

    def __post_init__(self) -> None:
        self.prompt_len = self.cached_tokens = len(self.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def unplanned(self) -> int:
        """Tokens that the next step could take. After the known ones comes the one that is being sampled."""
        if self.stepping < self.pending:
            return self.pending - self.stepping
        return int(self.part is Part.WHOLE and self.generated + 1 < self.sampling.max_tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def most_slots(self) -> int:
        """The KV positions it can come to need on this worker. The last token's KV is never computed."""
        return self.prompt_len + (0 if self.part is Part.PREFILL else self.sampling.max_tokens - 1)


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

    def check(self, prompt: Sequence[int], max_tokens: int) -> None:
        if not prompt:
            raise InvalidRequest("The prompt is empty. Send at least one token.", "prompt")
        self.check_ids(prompt, "prompt")
        if max_tokens < 1:
            raise InvalidRequest(f"max_tokens is {max_tokens}; it must be at least 1.", "max_tokens")
        if max_tokens > self.room(len(prompt)):
            limit = (
                f"the maximum context length of {self.max_model_len} tokens"
                if len(prompt) + max_tokens > self.max_model_len
                else f"a worker's KV pool of {self.slots} tokens (--kv-blocks)"
            )
            raise InvalidRequest(
                f"A prompt of {len(prompt)} tokens and an answer of up to {max_tokens} exceed {limit}. "
                "Shorten the prompt or lower max_tokens.",
                "max_tokens" if self.room(len(prompt)) > 0 else "prompt",
            )
