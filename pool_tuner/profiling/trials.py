"""The requests that make one prefill and one decode worker take steps of every kind, within a given time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pool_tuner.bench.client import Client
from pool_tuner.bench.content import Content
from pool_tuner.bench.load import play
from pool_tuner.profiling.profile import Sizes
from pool_tuner.report.results import Outcome
from pool_tuner.workloads.workload import PromptSegment, Session, Turn, Workload
from serving_core.cost_model.capacity import StepWork
from serving_core.errors import SetupError

_ROUNDS = 2  # so that a slow spell of the machine's does not fall on one kind of step alone
_LONGEST_PROMPT, _LONG_STREAMS = 16384, 8
_TURNS = 5
_FEWEST_STEPS, _MOST_STEPS = 3, 40  # at one batch size


class TimedStep(NamedTuple):
    start_s: float
    seconds: float
    work: StepWork


class Subject(Protocol):
    async def take_steps(self) -> list[list[TimedStep]]:
        """Each worker's, since the last call."""

    async def stop_splitting(self) -> None: ...


@dataclass(frozen=True)
class Lone:
    """A request that had the cluster to itself."""

    outcome: Outcome
    prompt_s: float  # in its prompt's steps


@dataclass
class Timings:
    steps: list[list[TimedStep]] = field(default_factory=list)  # runs of one worker's
    lone: list[Lone] = field(default_factory=list)
    apart: list[TimedStep] = field(default_factory=list)  # like steps, while the other worker was idle...
    together: list[TimedStep] = field(default_factory=list)  # ...and while it was not


class Trials:
    def __init__(self, client: Client, subject: Subject, sizes: Sizes) -> None:
        self._client, self._subject, self._sizes = client, subject, sizes
        self._timings, self._content, self._names = Timings(), Content(), itertools.count()
        self._token_s = self._step_s = 0.0  # rough, to fit the trials into their time

    async def run(self, seconds: float) -> Timings:
        await self._play([self._call(self._fit(16), 4)])  # which pays for what loads on first use
        round_s, readers = 0.8 * seconds / _ROUNDS, list[PromptSegment]()
        for _ in range(_ROUNDS):
            await self._short_prompts(0.12 * round_s)
            await self._alone(self._call(self._affordable(0.15 * round_s), 8))
            await self._falling_batch(
                [PromptSegment(next(self._names), 2) for _ in range(self._seats())], 0.35 * round_s
            )
            readers = readers or await self._long_contexts(0.15 * seconds)
            await self._falling_batch(readers, 0.1 * round_s)
        await self._subject.stop_splitting()
        await self._short_prompts(0.04 * seconds)
        await self._side_by_side(0.17 * seconds)
        return self._timings

    async def _side_by_side(self, seconds: float) -> None:
        """A request alone, and then beside a stream on the other worker. By turns, as a machine's speed drifts."""
        each_s = seconds / _TURNS / 2
        length = self._affordable(0.6 * each_s)
        steps = max(_FEWEST_STEPS, min(round(0.4 * each_s / self._step_s), _MOST_STEPS))
        stream = steps + min(round(length * self._token_s / self._step_s), _MOST_STEPS)
        for _ in range(_TURNS):
            self._timings.apart += itertools.chain(*(await self._play([self._call(length, steps)]))[1])
            _, runs = await self._play([self._call(length, steps), self._call(1, stream)])
            if len(runs) > 1 and all(runs):
                start_s, end_s = max(run[0].start_s for run in runs), min(run[-1].start_s for run in runs)
                self._timings.together += (
                    s for run in runs for s in run if start_s <= s.start_s + s.seconds / 2 <= end_s
                )

    async def _short_prompts(self, seconds: float) -> None:
        length, spent_s = 2, 0.0
        while length == 2 or (length <= self._fit(self._sizes.batch_tokens) and spent_s < seconds):
            lone = await self._alone(self._call(length, 3))
            self._token_s, self._step_s = lone.prompt_s / length, self._step_s or lone.prompt_s
            length, spent_s = 2 * length, spent_s + lone.outcome.e2el_s

    async def _long_contexts(self, seconds: float) -> list[PromptSegment]:
        """Prompts that both workers then have cached."""
        streams = min(_LONG_STREAMS, self._seats())
        length = max(
            1, min(self._affordable(seconds / streams), self._sizes.blocks * self._sizes.block_size // 2 // streams)
        )
        calls = [self._call(length, 2) for _ in range(streams)]
        for call in calls:
            await self._alone(call)
        return [call.prompt[0] for call in calls]

    async def _falling_batch(self, prompts: Sequence[PromptSegment], seconds: float) -> None:
        """All start together, and end in groups, so that the batch stays a while at each of some sizes."""
        sizes = sorted(
            {len(prompts)} | {n for power in range(13) for n in (1 << power, 3 << power) if n < len(prompts)}
        )
        # The largest are few and far between, as they are slow and their time is nearly linear.
        sizes = [size for size in sizes if size <= 16 or size == len(prompts) or size.bit_count() == 1][::-1]
        calls, steps = list[Turn](), 0
        for size, fewer in zip(sizes, [*sizes[1:], 0], strict=True):
            step_s = max(self._step_s, size * self._token_s)
            steps += min(max(round(seconds / len(sizes) / step_s), _FEWEST_STEPS), _MOST_STEPS)
            steps += (size == len(prompts)) * min(size, round(0.005 * size / step_s))  # while they all come in
            for prompt in prompts[fewer:size]:
                calls.append(
                    Turn(
                        (prompt,),
                        PromptSegment(
                            next(self._names), min(steps + 1, self._sizes.max_request_tokens - prompt.length)
                        ),
                    )
                )
        _, runs = await self._play(calls[::-1])
        # While they come in, the proxy competes for the cores as it does at no rate that could be kept up.
        peak = max((step for run in runs for step in run), key=lambda step: (step.work.sampled_tokens, -step.start_s))
        self._timings.steps += [[step for step in run if step.start_s > peak.start_s] for run in runs]

    async def _alone(self, call: Turn) -> Lone:
        (outcome,), runs = await self._play([call])
        self._timings.steps += runs
        self._timings.lone.append(
            Lone(outcome, sum(step.seconds for run in runs for step in run if step.work.prefill_qk_pairs))
        )
        return self._timings.lone[-1]

    async def _play(self, calls: Sequence[Turn]) -> tuple[Sequence[Outcome], list[list[TimedStep]]]:
        workload = Workload(tuple(Session(0, (call,)) for call in calls))
        outcomes = (await play(self._client, workload, content=self._content)).run.outcomes
        if error := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise SetupError(f"A request failed while profiling: {error}")
        return outcomes, await self._subject.take_steps()

    def _call(self, input_len: int, output_len: int) -> Turn:
        output_len = min(output_len, self._sizes.max_request_tokens - input_len)
        return Turn((PromptSegment(next(self._names), input_len),), PromptSegment(next(self._names), output_len))

    def _seats(self) -> int:
        return min(self._sizes.batch_size, self._sizes.waiting)

    def _affordable(self, seconds: float) -> int:
        return self._fit(min(max(2, round(seconds / self._token_s)), _LONGEST_PROMPT))

    def _fit(self, length: int) -> int:
        return min(length, self._sizes.max_request_tokens * 3 // 4)
