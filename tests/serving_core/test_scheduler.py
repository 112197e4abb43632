import itertools
from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from serving_core.block_keys import KeyChain
from serving_core.block_pool import BlockPool
from serving_core.drafting import Drafter
from serving_core.errors import InvalidRequest
from serving_core.request import Capacity, Part, Request, Sampling, State
from serving_core.scheduler import Scheduler
from serving_core.step import Admitted, Dropped, Limits, Sampled
from serving_core.step_time import StepTime
from serving_core.tiered_pool import TieredPool
from tests.support.fake_runner import FakeRunner, expected_answer, expected_scores

BLOCK, HOLD_S, VOCAB = 2, 10, 2


class Bench:
    def __init__(self, blocks=8, budget=8, seats=8, mixed=8, stages=1, places=0, ahead=0, sound_moves=10**6):
        self.sound_moves = sound_moves
        pool, self.tier = TieredPool(blocks, places, ahead) if places else BlockPool(blocks), {}
        self.scheduler = Scheduler(pool, Limits(BLOCK, budget, seats, mixed, 100, HOLD_S, stages))
        self.runner, self.now, self._ids = FakeRunner(blocks, BLOCK, VOCAB), 0, itertools.count()

    def add(self, prompt, count, part=Part.WHOLE, **sampling):
        keys = KeyChain(b"", "", BLOCK)
        request = Request(str(next(self._ids)), list(prompt), Sampling(count, **sampling), keys, part)
        self.scheduler.add(request)
        return request

    def step(self):
        chunks = self.scheduler.plan(self.now)
        self.scheduler.commit(chunks, self.runner.run(chunks), self.now)
        self.scheduler.check_invariants()
        return [len(chunk.tokens) for chunk in chunks]

    def carry(self):
        self.sound_moves -= 1
        fails = self.sound_moves < 0
        move, kv = self.scheduler.pool.take_move(), self.runner.kv
        for block, place in zip(move.blocks, move.places, strict=True):
            if move.saves:
                self.tier[place] = kv[block].copy()
            else:
                kv[block] = 0xBAD if fails else self.tier[place]
        (self.scheduler.pool.close_tier if fails else self.scheduler.pool.end_move)(move)

    def make_writable(self, blocks):
        """With no more moves than that takes."""
        while not self.scheduler.pool.is_writable(blocks):
            self.carry()

    def drain(self):
        return list(iter(self.step, []))


def is_right(request):
    prompt = request.tokens[: request.prompt_len]
    return request.tokens == prompt + expected_answer(prompt, request.generated, VOCAB, request.sampling.choice)


def first_tokens(request):
    return [expected_answer(request.tokens, 1, VOCAB, choice)[0] for choice in range(request.sampling.choices)]


def test_streams_go_first_and_a_prompt_takes_the_rest_of_the_budget():
    bench = Bench(blocks=20)
    bench.add([5], 4), bench.add([6], 4)
    bench.step()
    bench.add(range(10), 2)
    assert bench.drain() == [[1, 1, 6], [1, 1, 4], [1, 1, 1]]


def test_the_mixed_limit_applies_only_beside_streams():
    bench = Bench(blocks=20, mixed=2)
    bench.add([5], 3)
    bench.step()
    bench.add(range(14), 1)
    assert bench.drain() == [[1, 2], [1, 2], [8], [2]]


def test_a_cached_prompt_recomputes_only_its_last_block():
    bench = Bench()
    bench.add(range(6), 1)
    bench.drain()
    again = bench.add(range(6), 1)
    assert (bench.drain(), again.cached_tokens) == ([[2]], 4)


def test_a_prefix_that_is_being_computed_is_waited_for():
    bench = Bench(blocks=30, budget=20)
    twins, other = [bench.add([*range(6), n], 1) for n in (7, 8)], bench.add([9] * 3, 1)
    assert bench.drain() == [[7, 3], [1]] and all(map(is_right, [*twins, other]))


def test_the_youngest_is_preempted_and_recomputes():
    bench = Bench(blocks=7)
    old, young = bench.add([1, 2], 12), bench.add([3, 4], 12)
    bench.drain()
    assert bench.scheduler.preemptions == 1
    assert old.recomputed_tokens == 0 < young.recomputed_tokens
    assert all(is_right(request) and request.generated == 12 for request in (old, young))


def test_a_stop_token_ends_the_request():
    bench = Bench()
    request = bench.add([1], 9, stop_token_ids=frozenset(range(VOCAB)))
    bench.drain()
    assert (request.generated, bench.scheduler.take_events()[-1].finish_reason) == (1, "stop")


def test_blocks_that_a_step_is_writing_stay_held_until_it_ends():
    bench = Bench()
    request = bench.add(range(4), 1)
    chunks = bench.scheduler.plan(0)
    bench.scheduler.remove(request)
    assert bench.scheduler.pool.held == 2
    bench.scheduler.commit(chunks, bench.runner.run(chunks), 0)
    assert bench.scheduler.pool.held == 0


def test_a_step_is_planned_behind_the_one_that_samples_its_token():
    bench = Bench()
    request, prefill = bench.add([1, 0, 1], 2), bench.add([0, 0], 5, Part.PREFILL)
    first, second = bench.scheduler.plan(0), bench.scheduler.plan(0)
    assert [(chunk.request, chunk.start, chunk.follows) for chunk in second] == [(request, 3, True)]
    bench.scheduler.commit(first, bench.runner.run(first), 0)
    assert bench.scheduler.plan(0) == [] and prefill.state is State.HELD  # the last token is under way
    bench.scheduler.commit(second, bench.runner.run(second), 0)
    assert request.generated == 2 and is_right(request)


def test_the_token_computed_past_a_stop_token_is_dropped():
    bench = Bench()
    request = bench.add([1], 9, stop_token_ids=frozenset(range(VOCAB)))
    for chunks in [bench.scheduler.plan(0), bench.scheduler.plan(0)]:
        assert bench.scheduler.pool.held > 0
        bench.scheduler.commit(chunks, bench.runner.run(chunks), 0)
    assert (request.generated, bench.scheduler.pool.held) == (1, 0)


@pytest.mark.parametrize("length", [1, 4, 5])
def test_choices_share_one_computing_of_the_prompt(length):
    bench = Bench(blocks=16)
    stem = bench.add(range(length), 3, choices=3)
    assert bench.drain() == [[length], [1, 1, 1], [1, 1, 1]]
    assert [(branch.generated, is_right(branch)) for branch in stem.branches.values()] == [(3, True)] * 3
    assert bench.scheduler.pool.held == 0


def test_choices_that_do_not_fit_take_turns():
    bench = Bench(blocks=4, seats=2)
    stem = bench.add(range(5), 4, choices=5)
    bench.drain()
    assert [(branch.generated, is_right(branch)) for branch in stem.branches.values()] == [(4, True)] * 5


def test_a_prompt_is_scored_in_full_even_when_cached():
    bench = Bench(budget=3)
    bench.add(range(8), 1)
    bench.drain()
    request = bench.add(range(8), 2, prompt_logprobs=0)
    bench.drain()
    assert request.scores == expected_scores(range(8)) and request.cached_tokens == 0


def test_a_hold_lasts_until_its_deadline():
    bench = Bench()
    request = bench.add(range(3), 5, Part.PREFILL)
    bench.drain()
    assert (request.state, bench.scheduler.pool.held, bench.scheduler.next_deadline) == (State.HELD, 2, HOLD_S)
    bench.now = HOLD_S
    bench.step()
    assert isinstance(bench.scheduler.take_events()[-1], Dropped) and bench.scheduler.pool.held == 0


def test_a_reservation_needs_no_budget_and_gives_no_hit():
    bench = Bench(blocks=20, budget=3)
    bench.add([9] * 9, 1), bench.add([8], 1)
    reserved, twin = bench.add(range(5), 3, Part.DECODE), bench.add(range(5), 1)
    bench.step()
    assert reserved.state is State.RECEIVING
    bench.drain()
    assert twin.cached_tokens == 0 and is_right(twin)


def test_output_that_is_not_a_number_ends_only_its_own_request():
    bench = Bench()
    spoilt, sound = bench.add([1], 3), bench.add([2], 3)
    chunks = bench.scheduler.plan(0)
    bench.scheduler.commit(chunks, [None, bench.runner.run(chunks)[1]], 0)
    bench.drain()
    assert [event.request for event in bench.scheduler.take_events() if isinstance(event, Dropped)] == [spoilt]
    assert sound.generated == 3


def test_the_largest_request_that_passes_the_check_finishes():
    capacity, bench = Capacity(vocab_size=9, max_model_len=99, slots=8 * BLOCK), Bench(blocks=8)
    with pytest.raises(InvalidRequest, match="KV pool of 16"):
        capacity.check([1] * 5, 13)
    capacity.check([1] * 5, 12)
    request = bench.add([1] * 5, 12)
    bench.drain()
    assert request.generated == 12


class SchedulerMachine(RuleBasedStateMachine):
    """Any call may fall between `plan` and `commit`, as it does in a worker."""

    def __init__(self, seen, stages, options=False):
        super().__init__()
        self.stages, self.options = stages, options
        self.seen, self.requests, self.steps, self.removed = seen, [], deque(), set()

    @initialize(
        budget=st.sampled_from([1, 3, 8]),
        seats=st.sampled_from([2, 8]),
        mixed=st.sampled_from([1, 8]),
        tier=st.sampled_from([(1, 0), (4, 1), (24, 0), (24, 3), (24, 0, 3), (4, 1, 9)]),
    )
    def start(self, budget, seats, mixed, tier):
        self.bench = Bench(8, budget, seats, mixed, self.stages, *tier if self.options else ())
        self.scheduler, self.index = self.bench.scheduler, set()
        if self.options:
            self.scheduler.drafter = Drafter(lambda: StepTime(1, 0.01))

    @precondition(lambda self: self.scheduler.pool.has_moves)
    @rule()
    def carry(self):
        self.bench.carry()

    @precondition(lambda self: self.options and self.requests)
    @rule(index=st.integers(0, 9), times=st.integers(1, 12))
    def ask_again(self, index, times):
        earlier = self.pick(index, *State)
        self.add(earlier.tokens[:7], 9, Part.WHOLE, {})
        for _ in range(times):
            self.advance(2)
            if self.scheduler.pool.has_moves:
                self.bench.carry()

    def pick(self, index, *states):
        fitting = [request for request in self.requests if request.state in states]
        return fitting[index % len(fitting)] if fitting else None

    @rule(
        prompt=st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=7),
        count=st.integers(2, 10),
        part=st.sampled_from(Part),
        how=st.sampled_from([{}, {}, {"choices": 3}, {"prompt_logprobs": 0}, {"choices": 2, "prompt_logprobs": 0}]),
    )
    def add(self, prompt, count, part, how):
        self.requests.append(self.bench.add(prompt, count, part, **how))

    @rule(index=st.integers(0, 9), choice=st.integers(0, 1))
    def abandon(self, index, choice):
        if (request := self.pick(index, *State)) and request.is_stem:
            self.scheduler.abandon(request, choice)

    @property
    def chunks(self):
        return [chunk for step in self.steps for chunk in step]

    @rule(times=st.integers(1, 7), depth=st.sampled_from([1, 2]))
    def advance(self, times=1, depth=2):
        for _ in range(times):
            if len(self.steps) >= max(depth, self.stages) or not self.plan():
                chunks = self.steps.popleft() if self.steps else []
                self.scheduler.commit(chunks, self.bench.runner.run(chunks), self.bench.now)
            self.a_step_keeps_its_blocks()

    def plan(self):
        streams = {request for request in self.scheduler.running if request.unplanned == 1}
        chunks = self.scheduler.plan(self.bench.now)
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.scheduler.limits.batch_tokens
        assert all(chunk.tokens for chunk in chunks)
        if self.stages > 1:
            self.seen["filled the pipeline"] += bool(chunks) and len(self.steps) + 1 == self.stages
        elif chunks or not self.steps:
            assert streams & set(self.scheduler.running) <= {chunk.request for chunk in chunks}
        else:
            self.seen["put off a preemption"] += bool(streams)
        self.seen["copied a tail"] += any(chunk.copy for chunk in chunks)
        self.seen["followed"] += any(chunk.follows for chunk in chunks)
        self.bench.make_writable([block for chunk in chunks for block in chunk.written(BLOCK)])
        self.steps += [chunks] if chunks else []
        return chunks

    @rule(index=st.integers(0, 9))
    def remove(self, index):
        if request := self.pick(index, State.WAITING, State.RECEIVING, State.RUNNING, State.HELD):
            self.seen["removed in a step"] += any(chunk.request is request for chunk in self.chunks)
            self.removed.add(request)
            self.scheduler.remove(request)
            self.scheduler.remove(request)

    @rule(index=st.integers(0, 9), with_tail=st.booleans())
    def receive(self, index=0, with_tail=True):
        if request := self.pick(index, State.RECEIVING):
            length = request.prompt_len if with_tail else request.prompt_len // BLOCK * BLOCK
            self.bench.make_writable(request.lease.blocks[request.computed // BLOCK :])
            self.bench.runner.fill(request.lease.blocks, request.tokens[:length], request.computed)
            self.scheduler.received(request, first_tokens(request), length)
            self.seen["received"] += 1

    @rule(index=st.integers(0, 9), with_token=st.booleans())
    def fail_transfer(self, index, with_token):
        if (request := self.pick(index, State.RECEIVING, State.WAITING)) and request.part is Part.DECODE:
            self.bench.make_writable(request.lease.blocks[request.computed // BLOCK :])
            self.bench.runner.kv[request.lease.blocks[request.computed // BLOCK :]] = 0xBAD
            self.scheduler.recompute(request, first_tokens(request) if with_token else [])
            self.seen["failed transfer"] += 1

    @rule()
    def pass_time(self):
        self.bench.now += HOLD_S

    @invariant()
    def a_step_keeps_its_blocks(self):
        for chunk in self.chunks:
            assert {*chunk.blocks, *(chunk.copy or ())} <= {*chunk.request.lease.blocks, *chunk.request.retired.blocks}
            self.seen["read a retired block"] += bool(chunk.request.retired.blocks)

    @invariant()
    def the_index_has_what_is_stored(self):
        stored, evicted = self.scheduler.pool.take_changes()
        assert self.index.isdisjoint(stored) and self.index.issuperset(evicted)
        self.index = self.index.union(stored).difference(evicted)
        assert self.index == set(self.scheduler.pool.stored_keys())

    @invariant()
    def every_token_is_right(self):
        self.scheduler.check_invariants()
        for event in self.scheduler.take_events():
            assert not isinstance(event, Sampled) or is_right(event.request)
            if isinstance(event, Sampled) and event.request.scores:
                assert event.request.scores == expected_scores(event.request.tokens[: event.request.prompt_len])
                self.seen["scored"] += 1
            self.seen["hit"] += isinstance(event, Admitted) and event.hit_tokens > 0
            self.seen["expired"] += isinstance(event, Dropped)

    def teardown(self):
        """Whatever came before, every request finishes and nothing stays held."""
        if not hasattr(self, "bench"):
            return
        for _ in range(100 * len(self.requests)):
            self.advance()
            self.receive()
            self.pass_time()
            if self.scheduler.pool.has_moves:
                self.bench.carry()
        assert not self.scheduler.requests and self.scheduler.pool.held == 0
        for request in set(self.requests) - self.removed:
            answers = [request]
            if request.is_stem:
                assert request.first_tokens == first_tokens(request)
                wanted = set(range(request.sampling.choices)) - request.abandoned
                answers = [] if request.part is Part.PREFILL else [request.branches[choice] for choice in wanted]
            for answer in answers:
                assert is_right(answer)
                assert answer.generated == (1 if request.part is Part.PREFILL else request.sampling.max_tokens)
        self.seen["preempted"] += self.scheduler.preemptions
        self.seen["lost the tier"] += self.bench.sound_moves < 0
        self.seen["restored"] += self.scheduler.pool.restored
        self.seen["kept a draft"] += self.scheduler.accepted
        self.seen["refused a draft"] += self.scheduler.drafted - self.scheduler.accepted


def test_the_scheduler_keeps_its_invariants():
    seen = Counter()
    run_state_machine_as_test(lambda: SchedulerMachine(seen, 1), settings=settings(max_examples=300))
    assert set(+seen) == {
        "preempted",
        "hit",
        "received",
        "failed transfer",
        "expired",
        "removed in a step",
        "followed",
        "copied a tail",
        "scored",
        "put off a preemption",
        "read a retired block",
    }


def test_so_it_does_with_a_pipeline():
    seen = Counter()
    run_state_machine_as_test(lambda: SchedulerMachine(seen, 3), settings=settings(max_examples=100))
    assert {"filled the pipeline", "preempted", "read a retired block", "copied a tail"} <= set(+seen)
    assert not seen["followed"]


@pytest.mark.parametrize("stages", [1, 3])
def test_so_it_does_with_drafts_and_a_second_tier(stages):
    seen = Counter()
    run_state_machine_as_test(lambda: SchedulerMachine(seen, stages, True), settings=settings(max_examples=80))
    assert {"restored", "lost the tier", "kept a draft", "refused a draft", "preempted"} <= set(+seen)


def test_a_pipelines_steps_share_the_streams_out_and_take_a_prompts_chunks_in_a_row():
    bench = Bench(blocks=30, stages=3)
    streams = [bench.add([n], 2) for n in range(6)]
    bench.step()
    steps = [bench.scheduler.plan(0) for _ in range(3)]
    assert [[chunk.request for chunk in step] for step in steps] == [streams[:2], streams[2:4], streams[4:]]
    (bench := Bench(blocks=30, stages=3)).add(range(20), 1)
    assert [bench.scheduler.plan(0)[0].start for _ in range(3)] == [0, 8, 16]
