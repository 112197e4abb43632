"""Takes a run of like decode steps at once. Most steps are such, and one by one they would be most of the cost."""

from serving_core.block_keys import blocks_for
from serving_core.request import Part, Token
from serving_core.scheduler import Scheduler

TOKEN = Token(0)


class LeapingScheduler(Scheduler):
    def steady_steps(self) -> int:
        """How many coming steps would each give every running request a token, and at most the last would end one.

        The caller knows that no waiting request can be admitted.
        """
        if not self.running or self.held:
            return 0
        size, steps = self.limits.block_size, 1 << 30
        spare = self.pool.free // len(self.running)
        for request in self.running:
            length = len(request.tokens)
            if length - request.computed != 1 or request.part is not Part.WHOLE or request.computed_before >= length:
                return 0
            room = (len(request.lease.blocks) + spare) * size - request.computed
            steps = min(steps, room, request.sampling.max_tokens + request.prompt_len - length)
        return steps

    def leap(self, steps: int, now: float) -> None:
        """As `plan` and `commit`, up to `steady_steps` times, but with an event only for the last token of each."""
        size = self.limits.block_size
        for request in self.running:
            self.pool.grow(request.lease, blocks_for(request.computed + steps, size))
        for request in list(self.running):
            request.tokens += [TOKEN.id] * (steps - 1)
            self._advance(request, request.computed + steps)
            self._append(request, [TOKEN], now)
