"""Takes a run of like steps at once. Most steps are such, and one by one they would be most of the cost."""

from typing import NamedTuple

from serving_core.cost_model.capacity import StepWork
from serving_core.kv.block_hash import blocks_for
from serving_core.request import Request
from serving_core.sampling import Token
from serving_core.scheduling.scheduler import Scheduler

TOKEN = Token(0)


class SteadyRun(NamedTuple):
    """Steps that each give every stream a token and one prompt a full chunk. At most the last ends a request."""

    steps: int
    streams: list[Request]
    prompt: Request | None
    chunk: int
    first: StepWork

    def work(self, steps: int) -> StepWork:
        """Of the first so many."""
        growth = StepWork(0, self.chunk**2, len(self.streams))
        return self.first.times(steps).plus(growth, steps * (steps - 1) / 2)


class FastForwardScheduler(Scheduler):
    def steady(self, *, with_prompts: bool) -> SteadyRun | None:
        """The caller knows that no waiting request can be admitted."""
        if not self.running or self.held:
            return None
        config, spare = self.config, self.pool.free // len(self.running)
        steps, streams, prompt, keys = 1 << 30, [], None, 0
        for request in self.running:
            length, computed = len(request.tokens), request.num_computed_tokens
            if length - computed > 1:
                prompt = prompt or request
                continue
            if length == request.prompt_len or request.num_computed_before_loss > computed:
                return None
            room = (len(request.block_table.blocks) + spare) * config.block_size - computed
            steps, keys = min(steps, room, request.sampling.max_tokens + request.prompt_len - length), keys + computed
            streams.append(request)
        chunk, pairs = 0, 0.0
        if prompt:
            budget = config.batch_tokens - len(streams)
            chunk = self.prompt_budget(streams, budget)
            if not with_prompts or chunk < 2 or prompt.num_computed_before_loss > prompt.num_computed_tokens:
                return None
            steps, pairs = (
                min(steps, (prompt.num_uncomputed_tokens - 1) // chunk),
                chunk * (prompt.num_computed_tokens + chunk / 2),
            )
            if config.paced and streams:  # its chunks shrink as the contexts grow
                changes = (n for n in range(1, steps) if self.prompt_budget(streams, budget, n, chunk) != chunk)
                steps = next(changes, steps)
        first = StepWork(len(streams) + chunk, pairs, keys, len(streams))
        return SteadyRun(steps, streams, prompt, chunk, first) if steps else None

    def leap(self, steady: SteadyRun, steps: int, now: float) -> None:
        """As `plan` and `commit` so many times, but with an event only for each stream's last token."""
        for request in steady.streams:
            self.pool.grow(request.block_table, blocks_for(request.num_computed_tokens + steps, self.config.block_size))
        if steady.prompt:
            self._mark_computed(steady.prompt, steady.prompt.num_computed_tokens + steps * steady.chunk)
        for request in steady.streams:
            request.tokens += [TOKEN.id] * (steps - 1)
            self._mark_computed(request, request.num_computed_tokens + steps)
            self._append_tokens(request, [TOKEN], now)
