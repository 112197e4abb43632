"""Takes a run of like steps at once. Most steps are such, and one by one they would be most of the cost."""

from typing import NamedTuple

from serving_core.cost_model.capacity import Mix
from serving_core.kv.block_hash import blocks_for
from serving_core.request import Request, Token
from serving_core.scheduling.scheduler import Scheduler

TOKEN = Token(0)


class Steady(NamedTuple):
    """Steps that each give every stream a token and one prompt a full chunk. At most the last ends a request."""

    steps: int
    streams: list[Request]
    prompt: Request | None
    chunk: int
    first: Mix

    def work(self, steps: int) -> Mix:
        """Of the first so many."""
        growth = Mix(0, self.chunk**2, len(self.streams))
        return self.first.times(steps).plus(growth, steps * (steps - 1) / 2)


class LeapingScheduler(Scheduler):
    def steady(self, *, with_prompts: bool) -> Steady | None:
        """The caller knows that no waiting request can be admitted."""
        if not self.running or self.held:
            return None
        limits, spare = self.limits, self.pool.free // len(self.running)
        steps, streams, prompt, keys = 1 << 30, [], None, 0
        for request in self.running:
            length, computed = len(request.tokens), request.computed
            if length - computed > 1:
                prompt = prompt or request
                continue
            if length == request.prompt_len or request.computed_before > computed:
                return None
            room = (len(request.lease.blocks) + spare) * limits.block_size - computed
            steps, keys = min(steps, room, request.sampling.max_tokens + request.prompt_len - length), keys + computed
            streams.append(request)
        chunk, pairs = 0, 0.0
        if prompt:
            budget = limits.batch_tokens - len(streams)
            chunk = self.prompt_budget(streams, budget)
            if not with_prompts or chunk < 2 or prompt.computed_before > prompt.computed:
                return None
            steps, pairs = min(steps, (prompt.pending - 1) // chunk), chunk * (prompt.computed + chunk / 2)
            if limits.paced and streams:  # its chunks shrink as the contexts grow
                changes = (n for n in range(1, steps) if self.prompt_budget(streams, budget, n, chunk) != chunk)
                steps = next(changes, steps)
        first = Mix(len(streams) + chunk, pairs, keys, len(streams))
        return Steady(steps, streams, prompt, chunk, first) if steps else None

    def leap(self, steady: Steady, steps: int, now: float) -> None:
        """As `plan` and `commit` so many times, but with an event only for each stream's last token."""
        for request in steady.streams:
            self.pool.grow(request.lease, blocks_for(request.computed + steps, self.limits.block_size))
        if steady.prompt:
            self._advance(steady.prompt, steady.prompt.computed + steps * steady.chunk)
        for request in steady.streams:
            request.tokens += [TOKEN.id] * (steps - 1)
            self._advance(request, request.computed + steps)
            self._append(request, [TOKEN], now)
