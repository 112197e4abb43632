"""A real scheduler and pool, stepped by hand over a fake model."""

import itertools

from serving_core.kv.block_hash import BlockHasher
from serving_core.kv.block_pool import BlockPool
from serving_core.kv.offload_pool import OffloadPool
from serving_core.request import Phase, Request
from serving_core.sampling import SamplingParams
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.scheduler import Scheduler
from tests.support.fake_runner import FakeRunner, expected_answer
from tests.support.steps import chunks_of

BLOCK, HOLD_S, VOCAB = 2, 10, 2


class Bench:
    def __init__(
        self,
        blocks=8,
        budget=8,
        max_num_seqs=8,
        mixed=8,
        stages=1,
        offload_slots=0,
        ahead=0,
        ops_until_failure=10**6,
        proposer=None,
    ):
        self.ops_until_failure = ops_until_failure
        self.offload_store = {}
        pool = OffloadPool(blocks, offload_slots, ahead) if offload_slots else BlockPool(blocks)
        self.scheduler = Scheduler(
            pool, SchedulerConfig(BLOCK, budget, max_num_seqs, mixed, 100, HOLD_S, stages), proposer=proposer
        )
        self.runner, self.now, self._ids = FakeRunner(blocks, BLOCK, VOCAB), 0, itertools.count()

    def add(self, prompt, count, phase=Phase.WHOLE, **sampling):
        hasher = BlockHasher(b"", "", BLOCK)
        request = Request(str(next(self._ids)), list(prompt), SamplingParams(count, **sampling), hasher, phase)
        self.scheduler.add(request)
        return request

    def step(self):
        step = self.scheduler.schedule(self.now)
        self.scheduler.commit(step, self.runner.run(step), self.now)
        self.scheduler.check_invariants()
        return [len(chunk.tokens) for chunk in chunks_of(step)]

    def run_offload_op(self):
        self.ops_until_failure -= 1
        fails = self.ops_until_failure < 0
        op, kv = self.scheduler.pool.take_offload_op(), self.runner.kv
        for block, slot in zip(op.blocks, op.offload_slots, strict=True):
            if op.is_save:
                self.offload_store[slot] = kv[block].copy()
            else:
                kv[block] = 0xBAD if fails else self.offload_store[slot]
        if fails:
            self.scheduler.pool.disable_offload(op)
        else:
            self.scheduler.pool.finish_offload_op(op)

    def make_writable(self, blocks):
        """With no more ops than that takes."""
        while not self.scheduler.pool.is_writable(blocks):
            self.run_offload_op()

    def drain(self):
        return list(iter(self.step, []))


def is_right(request):
    prompt = request.tokens[: request.prompt_len]
    return request.tokens == prompt + expected_answer(prompt, request.num_output_tokens, VOCAB, request.sampling.choice)


def first_tokens(request):
    return [expected_answer(request.tokens, 1, VOCAB, choice)[0] for choice in range(request.sampling.choices)]
