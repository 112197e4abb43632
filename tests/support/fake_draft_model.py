"""A draft model that is the fake model itself. It guesses right only from the right KV, unless it is told to miss."""

from serving_core.cost_model.step_time import StepTime
from serving_core.kv.block_pool import BlockPool
from serving_core.scheduling.draft_model.proposer import MAX_ROWS, DraftModelProposer
from serving_core.scheduling.draft_model.sequence import DraftLimits
from serving_core.scheduling.work import step_work_of
from tests.support.fake_runner import FakeRunner


class FakeDraftModel:
    max_tokens = MAX_ROWS

    def __init__(self, blocks, block_size, vocab_size, target_time, own_time, max_model_len=10**6):
        self.misses = lambda position: False
        self.seconds = 0.0
        self.catch_up_s = 0.0
        self.tokens = 0
        self._own_time = own_time
        self._runner = FakeRunner(blocks, block_size, vocab_size)
        self._limits = DraftLimits(block_size, max_model_len, vocab_size, vocab_size)
        self.proposer = DraftModelProposer(self, BlockPool(blocks), self._limits, lambda: target_time, 0.05)

    def step_time(self):
        return self._own_time

    def run(self, step):
        work = step_work_of(step)
        assert work.tokens <= self.max_tokens and step.num_samples <= MAX_ROWS
        assert all(chunk.end <= self._limits.max_model_len for chunk in step.chunks)
        self.seconds += self._own_time.of(work)
        self.catch_up_s += 0 if step.num_samples else self._own_time.of(work)
        self.tokens += int(work.tokens)
        positions = [chunk.end - back for chunk in step.chunks for back in reversed(range(chunk.num_samples))]
        samples = self._runner.run(step).token_ids
        vocab_size = self._limits.vocab_size
        return [(token + self.misses(at)) % vocab_size for token, at in zip(samples, positions, strict=True)]


def nearly_free(blocks, block_size, vocab_size):
    return FakeDraftModel(blocks, block_size, vocab_size, StepTime(1, 0.001), StepTime(0.001, 0.0001))
