"""The limits that a scheduler works within."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SchedulerConfig:
    block_size: int
    batch_tokens: int  # the budget of a step
    batch_size: int  # requests that run or receive at once
    mixed_tokens: int  # prompt tokens in a step that also decodes
    max_waiting: int  # requests not yet admitted; the engine refuses more, which bounds the memory that prompts take
    hold_s: float  # how long a finished prefill's blocks wait for the peer
    stages: int = 1  # of a pipeline, each of which can have a step of its own
    paced: bool = False  # a step that also decodes takes no more prompt tokens than its streams' gap target allows

    def with_mixed_tokens(self, tokens: int | None) -> "SchedulerConfig":
        """None: as many as the gap target allows."""
        return replace(self, mixed_tokens=tokens or self.batch_tokens, paced=tokens is None)

    @property
    def max_num_seqs(self) -> int:
        """No more requests run than a step has tokens, so every stream advances in every step."""
        return min(self.batch_size, self.batch_tokens)
