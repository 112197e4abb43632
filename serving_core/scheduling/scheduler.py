"""Decides what each step computes. A step is three calls: `plan`, run the model, `commit`.

With a budget of 8, two requests that are decoding and a new prompt of 10 tokens, the steps are [1, 1, 6], [1, 1, 4]
and [1, 1, 1]. A prompt's blocks are all taken at admission, so only a growing answer can run out. Then the youngest
running request is preempted: it gives its blocks back, and later recomputes whatever the cache has not kept.

Every method may be called while a step runs, `plan` too: it then plans the step after, supposing that no request
meets a stop token. One that does has a token computed in vain. Steps are committed in order.

With a drafter, a step of streams alone may also have guesses at their next tokens. Each guess gets a draw, as if it
were known. They are kept as far as they equal what was drawn before them, so the answer is the one without guesses.

A stream whose grammar is costly sits steps out until its mask has been computed beside them (mask_pacer.py).

A request for several choices is a *stem*: it computes or receives the prompt, and has each choice's first token. It
then forks into a *branch* for each choice. Branches share the prompt's whole blocks, and copy its last, partial one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from serving_core.cost_model.capacity import StepWork
from serving_core.cost_model.step_time import StepTime
from serving_core.kv.block_hash import BlockHash, blocks_for
from serving_core.kv.block_pool import BlockPool
from serving_core.request import Phase, Request, State
from serving_core.sampling import Token
from serving_core.scheduling.config import SchedulerConfig
from serving_core.scheduling.mask_pacer import POLL_S, MaskPacer, affordable
from serving_core.scheduling.ngram_proposer import NgramProposer
from serving_core.scheduling.outputs import Admitted, Chunk, Dropped, Event, Sampled
from serving_core.scheduling.pacing import paced_tokens


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        config: SchedulerConfig,
        step_time: Callable[[], StepTime] = StepTime,
        proposer: NgramProposer | None = None,
    ) -> None:
        """`step_time` gives the worker's latest measure of its steps, for `limits.paced`."""
        self.pool, self.config, self.step_time = pool, config, step_time
        self.requests: dict[str, Request] = {}  # every one that is not done
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.receiving: set[Request] = set()
        self.held: dict[Request, float] = {}  # the deadline of each, soonest first
        self.proposer = proposer
        self.preemptions = self.num_draft_tokens = self.num_accepted_tokens = 0
        self._drafts_under_way = 0
        self._steps_under_way = 0
        self._events: list[Event] = []
        self._masks = MaskPacer()
        self._planned_at = 0.0

    @property
    def next_deadline(self) -> float | None:
        """When to plan again if nothing else happens."""
        if self._masks.busy:
            return self._planned_at + POLL_S
        return next(iter(self.held.values()), None)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def add(self, request: Request) -> None:
        assert request.state is State.NEW and request.id not in self.requests
        assert request.max_slots <= self.pool.size * self.config.block_size, "see Capacity.check"
        self.requests[request.id] = request
        request.state = State.WAITING
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """End a request in any state; safe to call twice. The caller has stopped any transfer into its blocks."""
        self._detach(request)
        self.requests.pop(request.id, None)
        request.state = State.DONE
        if not request.num_in_flight_tokens:  # else `commit` releases it, once the steps have stopped writing
            self.pool.release(request.block_table)
            self.pool.release(request.pinned_blocks)

    def abort_choice(self, request: Request, choice: int) -> None:
        """End one choice of a stem, before or after the fork."""
        request.aborted_choices.add(choice)
        if child := request.children.get(choice):
            self.remove(child)

    def received(self, request: Request, first_tokens: Sequence[int], length: int) -> None:
        """The KV of `length` prompt tokens, as a rule all of them, is now here: join the running batch."""
        assert request.state is State.RECEIVING
        self._detach(request)
        self._mark_computed(request, length)
        request.take_over(first_tokens)
        request.state = State.RUNNING
        self.running.append(request)
        if request.is_parent and not request.num_uncomputed_tokens:
            self._fork(request)

    def recompute(self, request: Request, first_tokens: Sequence[int]) -> None:
        """The peer's KV will not come, and its transfer is stopped: compute the prompt here."""
        assert request.phase is Phase.DECODE
        request.take_over(first_tokens)
        if request.state is State.NEW:
            self.add(request)
        elif request.state is State.RECEIVING:
            self._requeue(request)

    def schedule(self, now: float) -> list[Chunk]:
        """Empty if there is nothing to do before an event, or before the step under way is committed."""
        assert self._steps_under_way < max(2, self.config.stages)
        self._planned_at = now
        self._expire_holds(now)
        if (self._drafts_under_way and self.config.stages == 1) or not self._make_room():
            return []
        stages = self.config.stages
        sitting_out = self._masks.hold_back(self.running)
        streams = [request for request in self._plannable(sitting_out) if request.num_schedulable_tokens == 1]
        # A pipeline is kept full by giving each step only its share of them.
        chunks = [self._chunk(request, 1) for request in streams[: -(-len(self.running) // stages)]]
        budget = self.config.batch_tokens - len(chunks)
        answers = [chunk.request for chunk in chunks if chunk.request.phase is not Phase.PREFILL]
        decoding = {chunk.request for chunk in chunks}
        if stages > 1:  # the other streams are left for the next step
            decoding.update(request for request in self.running if request.num_schedulable_tokens == 1)
        num_schedulable_tokens = sum(
            request.num_schedulable_tokens for request in self.running if request not in decoding
        )
        num_schedulable_tokens -= sum(request.num_schedulable_tokens for request in sitting_out - decoding)
        if num_schedulable_tokens or self.waiting:
            admitted_from = len(self.running)
            self._admit(self.prompt_budget(answers, budget) - num_schedulable_tokens)
            sitting_out |= self._masks.hold_back(self.running[admitted_from:])
            budget = self.prompt_budget(answers, budget)  # a prompt that was just admitted may start far in
        for request in self._plannable(sitting_out):
            if budget and request not in decoding and request.num_schedulable_tokens:
                chunks.append(self._chunk(request, budget))
                budget -= len(chunks[-1].tokens)
        if self.proposer and chunks and all(chunk.request in decoding for chunk in chunks):
            room = min(budget, self.config.mixed_tokens, self.config.max_num_seqs - len(chunks))
            if drafts := affordable(self.proposer.propose([chunk.request for chunk in chunks], room)):
                if self._steps_under_way and stages == 1:
                    return []  # they go on from tokens that are still being sampled
                chunks = self._with_drafts(chunks, drafts)
        for chunk in chunks:
            self._drafts_under_way += chunk.num_draft_tokens
            chunk.request.num_in_flight_tokens += len(chunk.tokens) - chunk.num_draft_tokens
            chunk.request.needs_copy_on_write = False
        self._steps_under_way += bool(chunks)
        return chunks

    def prompt_budget(self, streams: Sequence[Request], budget: int, later_steps: int = 0, chunk: int = 0) -> int:
        """The prompt tokens that a step may have beside `streams`, out of `budget`.

        With `later_steps`, it is for the step that follows so many with `chunk` tokens of the oldest prompt each.
        """
        if not streams:
            return budget
        budget = min(budget, self.config.mixed_tokens)
        if not self.config.paced:
            return budget
        keys = sum(stream.num_computed_tokens for stream in streams) + later_steps * len(streams)
        starts = [
            request.num_computed_tokens + request.num_in_flight_tokens
            for request in self.running
            if request.num_schedulable_tokens > 1
        ] or [0]
        starts[0] += later_steps * chunk
        tpot_s = min(stream.tpot_s for stream in streams) / self.config.stages  # a token passes through every stage
        return paced_tokens(self.step_time(), StepWork(len(streams), 0, keys), max(starts), tpot_s, budget)

    def commit(self, chunks: Sequence[Chunk], tokens: Sequence[Token | None], now: float) -> None:
        """`tokens` has each chunk's draws in turn: None where the model's output was not a number."""
        self._steps_under_way -= bool(chunks)
        sampled = iter(tokens)
        for chunk in chunks:
            request, end = chunk.request, chunk.end - chunk.num_draft_tokens
            drawn = list(filter(None, islice(sampled, chunk.num_samples - chunk.num_draft_tokens)))
            after_drafts = list(islice(sampled, chunk.num_draft_tokens))
            self._drafts_under_way -= chunk.num_draft_tokens
            request.num_in_flight_tokens -= end - chunk.start
            if self.config.stages == 1 or not request.num_in_flight_tokens:  # else a later step may still read them
                self.pool.release(request.pinned_blocks)
            if request.state is State.DONE:
                self.remove(request)
            elif len(drawn) < chunk.num_samples - chunk.num_draft_tokens:
                self._drop(request, "the model's output is not finite")
            else:
                request.recomputed_tokens += max(0, min(end, request.num_computed_before_loss) - chunk.start)
                self._mark_computed(request, end)
                if chunk.prompt_logprob_ids:
                    request.prompt_logprobs[chunk.start :] = drawn[: len(chunk.prompt_logprob_ids)]
                if chunk.sampling:
                    self._append_tokens(request, drawn[len(chunk.prompt_logprob_ids) :], now)
                if chunk.num_draft_tokens:
                    self._accept(request, chunk.tokens[1:], after_drafts, now)

    def check_invariants(self) -> None:
        self.pool.check_invariants()
        homes = {
            State.WAITING: list(self.waiting),
            State.RUNNING: self.running,
            State.RECEIVING: list(self.receiving),
            State.HELD: list(self.held),
        }
        assert sorted(request.id for home in homes.values() for request in home) == sorted(self.requests)
        assert all(request.state is state for state, home in homes.items() for request in home)
        assert len(self.running) + len(self.receiving) <= self.config.max_num_seqs
        assert not any(request.block_table.blocks or request.num_computed_tokens for request in self.waiting)
        assert all(
            r.state is State.RUNNING for r in self.requests.values() if r.num_in_flight_tokens or r.pinned_blocks.blocks
        )
        assert all(request.num_uncomputed_tokens > 0 for request in self.running)
        assert all(
            r.num_computed_tokens <= len(r.block_table.blocks) * self.config.block_size for r in self.requests.values()
        )

    def _plannable(self, sitting_out: set[Request]) -> list[Request]:
        """In a pipeline no step can follow on from a token that is still being sampled."""
        ready = [r for r in self.running if r not in sitting_out] if sitting_out else self.running
        return (
            ready if self.config.stages == 1 else [r for r in ready if r.num_in_flight_tokens < r.num_uncomputed_tokens]
        )

    def _expire_holds(self, now: float) -> None:
        for request in [request for request, deadline in self.held.items() if deadline <= now]:
            self._drop(request, f"its blocks were not fetched within {self.config.hold_s:g} s")

    def _make_room(self) -> bool:
        """False if that takes a preemption, which must wait for the step under way: its victim may be in it."""
        for request in list(self.running):
            needed = blocks_for(
                request.num_computed_tokens + request.num_in_flight_tokens + request.num_schedulable_tokens,
                self.config.block_size,
            )
            while request.state is State.RUNNING and not self.pool.grow(request.block_table, needed):
                if self._steps_under_way:
                    return False
                victim = self.running[-1]
                victim.num_computed_before_loss = max(victim.num_computed_before_loss, victim.num_computed_tokens)
                self._requeue(victim)
                self.preemptions += 1
        return True

    def _admit(self, budget: int) -> None:
        """First come, first served. A reservation needs no budget, so it passes those that wait only for that."""
        for request in list(self.waiting):
            if budget <= 0 and request.phase is not Phase.DECODE:
                continue
            if self._is_being_computed(request):
                continue
            if not self._take_place(request):
                return
            self.waiting.remove(request)
            if request.phase is Phase.DECODE:
                request.state = State.RECEIVING
                self.receiving.add(request)
            else:
                request.state = State.RUNNING
                request.cached_tokens = min(request.cached_tokens, request.num_computed_tokens)
                self.running.append(request)
                budget -= request.num_uncomputed_tokens
            self._events.append(Admitted(request, request.num_computed_tokens))

    def _is_being_computed(self, request: Request) -> bool:
        """Whether a running prompt is about to fill a block that this one needs. Then it waits for the hit."""
        if request.phase is Phase.DECODE:
            return False
        size, keys = (
            self.config.block_size,
            request.block_hasher.full_block_hashes(request.tokens, request.max_cache_hit_tokens),
        )
        for other in self.running:
            index = other.num_computed_tokens // size
            will_fill = other.num_uncomputed_tokens > 1 and index < min(len(keys), len(other.tokens) // size)
            if (
                will_fill
                and other.block_hasher.full_block_hashes(other.tokens, (index + 1) * size)[index] == keys[index]
            ):
                return True
        return False

    def _take_place(self, request: Request) -> bool:
        """Take a seat, match the cache, and reserve the rest plus a block's room to grow."""
        if len(self.running) + len(self.receiving) >= self.config.max_num_seqs:
            return False
        size, length = self.config.block_size, len(request.tokens)
        keys = request.block_hasher.full_block_hashes(request.tokens, request.max_cache_hit_tokens)
        total = blocks_for(min(length + size, request.max_slots), size)
        if request.phase is not Phase.DECODE and self.pool.prefetch(keys, total):
            return False
        hits = self.pool.acquire(request.block_table, keys, total)
        if hits is not None:
            request.num_computed_tokens = hits * size
        return hits is not None

    def _chunk(self, request: Request, budget: int) -> Chunk:
        start = request.num_computed_tokens + request.num_in_flight_tokens
        sampling = request.sampling if request.num_schedulable_tokens <= budget else None
        known = request.tokens[start : start + budget]
        scored = request.tokens[start + 1 : start + 1 + budget] if request.needs_prompt_logprobs else ()
        blocks = tuple(request.block_table.blocks)
        copy = (
            (request.pinned_blocks.blocks[0], blocks[start // self.config.block_size])
            if request.needs_copy_on_write
            else None
        )
        return Chunk(request, start, known or [0], blocks, sampling, not known, scored, copy)

    def _with_drafts(self, chunks: list[Chunk], drafts: dict[Request, list[int]]) -> list[Chunk]:
        """No one is preempted for a draft. Chunks of one token stay in front, where a device wants them."""
        plain, longer = [], []
        for chunk in chunks:
            block_table, own = chunk.request.block_table, drafts.get(chunk.request)
            if own and self.pool.grow(block_table, blocks_for(chunk.end + len(own), self.config.block_size)):
                longer.append(
                    replace(
                        chunk, tokens=[*chunk.tokens, *own], blocks=tuple(block_table.blocks), num_draft_tokens=len(own)
                    )
                )
            else:
                plain.append(chunk)
        return plain + longer

    def _accept(self, request: Request, drafts: Sequence[int], tokens: Sequence[Token | None], now: float) -> None:
        """The KV of the drafts that are not kept lies past `num_computed_tokens`, and is overwritten."""
        self.num_draft_tokens += len(drafts)
        for draft, token in zip(drafts, tokens, strict=True):
            if request.state is State.DONE or request.tokens[-1] != draft or token is None:
                return
            self.num_accepted_tokens += 1
            self._mark_computed(request, request.num_computed_tokens + 1)
            self._append_tokens(request, [token], now)

    def _mark_computed(self, request: Request, computed: int) -> None:
        """Raise the count of computed tokens, and publish the blocks that this fills."""
        first, request.num_computed_tokens = request.num_computed_tokens // self.config.block_size, computed
        if computed // self.config.block_size > first:
            for index, key in enumerate(
                request.block_hasher.full_block_hashes(request.tokens, computed)[first:], first
            ):
                self.pool.publish(
                    request.block_table,
                    index,
                    key,
                    keep=request.pinned_blocks if request.num_in_flight_tokens else None,
                )

    def _append_tokens(self, request: Request, tokens: Sequence[Token], now: float) -> None:
        sampling, generated = request.sampling, request.num_output_tokens + 1
        if not (request.is_parent and request.first_tokens):  # else a peer has sampled them, and they have been sent
            for choice, token in enumerate(tokens, sampling.choice):
                self._events.append(Sampled(request, token, sampling.finish_reason(token.id, generated), choice))
            request.extend([token.id for token in tokens])
        if request.phase is Phase.PREFILL:
            self._name_tail(request)
            self._detach(request)
            request.state = State.HELD
            self.held[request] = now + self.config.hold_s
        elif request.is_parent:
            self._fork(request)
        elif sampling.finish_reason(tokens[0].id, generated):
            self.remove(request)

    def _name_tail(self, request: Request) -> list[BlockHash]:
        """Publish the prompt's partial last block. Returns its key, if there is one."""
        keys = request.block_hasher.all_block_hashes(request.tokens, request.prompt_len)
        if not request.prompt_len % self.config.block_size:
            return []
        self.pool.publish(request.block_table, len(keys) - 1, keys[-1], partial=True)
        return keys[-1:]

    def _fork(self, parent: Request) -> None:
        """A branch for which there is no room now waits as if preempted, and recomputes what the cache lacks."""
        tail = self._name_tail(parent)
        self._detach(parent)
        parent.state = State.DONE
        for child in parent.fork():
            self.requests[child.id] = child
            if not self._take_place(child):
                self._requeue(child)
                continue
            child.state, child.num_computed_tokens = State.RUNNING, parent.prompt_len
            child.needs_copy_on_write = bool(tail and self.pool.acquire(child.pinned_blocks, tail))
            self.running.append(child)
        self.remove(parent)

    def _requeue(self, request: Request) -> None:
        self._detach(request)
        self.pool.release(request.block_table)
        self.pool.release(request.pinned_blocks)
        request.state, request.num_computed_tokens, request.needs_copy_on_write = State.WAITING, 0, False
        self.waiting.appendleft(request)

    def _drop(self, request: Request, reason: str) -> None:
        self.remove(request)
        self._events.append(Dropped(request, reason))

    def _detach(self, request: Request) -> None:
        match request.state:
            case State.WAITING:
                self.waiting.remove(request)
            case State.RUNNING:
                self.running.remove(request)
            case State.RECEIVING:
                self.receiving.remove(request)
            case State.HELD:
                del self.held[request]
