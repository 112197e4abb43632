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
        sound_moves=10**6,
        proposer=None,
    ):
        self.sound_moves = sound_moves
        pool, self.tier = OffloadPool(blocks, offload_slots, ahead) if offload_slots else BlockPool(blocks), {}
        self.scheduler = Scheduler(
            pool, SchedulerConfig(BLOCK, budget, max_num_seqs, mixed, 100, HOLD_S, stages), proposer=proposer
        )
        self.runner, self.now, self._ids = FakeRunner(blocks, BLOCK, VOCAB), 0, itertools.count()

    def add(self, prompt, count, part=Phase.WHOLE, **sampling):
        keys = BlockHasher(b"", "", BLOCK)
        request = Request(str(next(self._ids)), list(prompt), SamplingParams(count, **sampling), keys, part)
        self.scheduler.add(request)
        return request

    def step(self):
        chunks = self.scheduler.schedule(self.now)
        self.scheduler.commit(chunks, self.runner.run(chunks), self.now)
        self.scheduler.check_invariants()
        return [len(chunk.tokens) for chunk in chunks]

    def carry(self):
        self.sound_moves -= 1
        fails = self.sound_moves < 0
        move, kv = self.scheduler.pool.take_offload_op(), self.runner.kv
        for block, place in zip(move.blocks, move.offload_slots, strict=True):
            if move.is_save:
                self.tier[place] = kv[block].copy()
            else:
                kv[block] = 0xBAD if fails else self.tier[place]
        (self.scheduler.pool.disable_offload if fails else self.scheduler.pool.finish_offload_op)(move)

    def make_writable(self, blocks):
        """With no more moves than that takes."""
        while not self.scheduler.pool.is_writable(blocks):
            self.carry()

    def drain(self):
        return list(iter(self.step, []))


def is_right(request):
    prompt = request.tokens[: request.prompt_len]
    return request.tokens == prompt + expected_answer(prompt, request.num_output_tokens, VOCAB, request.sampling.choice)


def first_tokens(request):
    return [expected_answer(request.tokens, 1, VOCAB, choice)[0] for choice in range(request.sampling.choices)]
