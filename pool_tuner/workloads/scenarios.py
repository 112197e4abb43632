"""Makes workloads: from a scenario's few numbers, or from a trace."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from pool_tuner.workloads.traces import HASH_BLOCK_TOKENS, Row, Trace
from pool_tuner.workloads.workload import PromptSegment, Session, Turn, Workload
from serving_core.errors import SetupError

Scenario = Literal["serving", "latency", "throughput", "shared-prefix", "chat"]

_REQUESTS = {"latency": 10, "throughput": 64}
_USUAL_REQUESTS, _USUAL_RATE = 100, 1.0


@dataclass(frozen=True)
class WorkloadSpec:
    scenario: Scenario = "serving"
    input_len: int = 512
    output_len: int = 128
    length_spread: float = 0.0  # lengths are uniform within this share of the mean, either way
    prefix_len: int | None = None
    prefixes: int = 4
    turns: int = 4
    think_s: float = 1.0
    trace: Trace | None = None
    time_scale: float = 1.0
    input_scale: float = 1.0
    output_scale: float = 1.0
    rate: float | None = None
    burstiness: float = 1.0  # the shape of the gaps' gamma distribution: 1 is Poisson, and less is burstier
    concurrency: int | None = None
    requests: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class LeftOut:
    """Requests that were asked for and are not sent, and how the others were read."""

    too_long: int = 0
    too_long_lines: Sequence[int] = field(default=(), repr=False)
    empty_lines: Sequence[int] = field(default=(), repr=False)
    room: int | None = None
    beyond_the_trace: int = 0
    reading: Sequence[str] = ()

    def notes(self) -> list[str]:
        notes = list(self.reading)
        if self.too_long:
            notes.append(
                f"Requests left out, as prompt and answer exceed the model's {self.room:,} tokens: {self.too_long:,}"
                f"{_lines(self.too_long_lines)}. --input-scale and --output-scale shorten them."
            )
        if self.empty_lines:
            count = len(self.empty_lines)
            notes.append(f"Rows left out, as a token count is 0 or missing: {count:,}{_lines(self.empty_lines)}.")
        if self.beyond_the_trace:
            notes.append(f"The trace has {self.beyond_the_trace:,} rows fewer than --requests asks for.")
        return notes


def make_workload(recipe: WorkloadSpec, room: int | None) -> tuple[Workload, LeftOut]:
    """`room`: the most tokens of prompt and answer. Longer requests are left out, and the rest keep their times."""
    rng, trace = random.Random(recipe.seed), recipe.trace
    if trace:
        rows = trace.rows[: recipe.requests]
        sessions, lines = list(_replayed(rows, recipe)), [row.line for row in rows]
    else:
        sessions, lines = list(_invented(recipe, rng)), []
    concurrency = recipe.concurrency or (1 if recipe.scenario == "latency" else None)
    at_once = recipe.rate == math.inf or (not recipe.rate and (concurrency or recipe.scenario == "throughput"))
    workload = Workload(tuple(sessions), concurrency, recipe.think_s)
    if at_once:
        workload = timed(workload, itertools.repeat(0.0))
    elif not (trace and trace.timed and (workload.rate or not recipe.rate)):
        shape, arrivals = recipe.burstiness, random.Random(f"arrivals {recipe.seed}")
        gaps = (arrivals.gammavariate(shape, 1) for _ in itertools.count())
        workload = timed(workload, itertools.accumulate(gaps, initial=0.0)).at_rate(recipe.rate or _USUAL_RATE)
    elif recipe.rate:
        workload = workload.at_rate(recipe.rate)

    def fits(call: Turn) -> bool:
        return room is None or call.input_len + call.output_len <= room

    kept = [Session(session.at_s, tuple(itertools.takewhile(fits, session.turns))) for session in workload.sessions]
    too_long = workload.requests - sum(len(session.turns) for session in kept)
    if too_long == workload.requests:
        shortest = min(call.input_len + call.output_len for call in workload.turns())
        raise SetupError(
            f"All {too_long:,} requests are too long: the shortest has {shortest:,} tokens of prompt and answer, and "
            f"the model takes {room:,}. Shorten them, as with --input-scale and --output-scale."
        )
    lost = sorted(line for line, session in zip(lines, kept, strict=False) if not session.turns)
    first_s = next(session.at_s for session in kept if session.turns)
    workload = replace(workload, sessions=tuple(Session(v.at_s - first_s, v.turns) for v in kept if v.turns))
    beyond = max(0, (recipe.requests or 0) - len(trace.rows)) if trace else 0
    return workload, LeftOut(
        too_long, lost, trace.empty_lines if trace else (), room, beyond, trace.notes if trace else ()
    )


def describe_workload(recipe: WorkloadSpec, workload: Workload, trace_path: Path | None) -> str:
    """In a sentence or two, for someone who has not seen the command."""
    inputs = [call.input_len for call in workload.turns()]
    outputs = [call.output_len for call in workload.turns()]
    source = f"{workload.requests:,} requests of {trace_path.name}" if trace_path else f"the {recipe.scenario} scenario"
    text = f"Workload: {source}, with prompts of {_lengths(inputs)} and answers of {_lengths(outputs)}."
    if (recipe.input_scale, recipe.output_scale) != (1, 1):
        text += f" That is after scaling them by {recipe.input_scale:g} and {recipe.output_scale:g}."
    if workload.shares_prefixes:
        text += f" A cache could supply {1 - sum(workload.fresh_tokens()) / sum(inputs):.0%} of the prompts' tokens."
    if recipe.trace and recipe.trace.timed:
        return f"{text} Arrivals follow the trace's pattern."
    pattern = "Poisson" if recipe.burstiness == 1 else f"burstiness {recipe.burstiness:g}"
    return f"{text} Arrivals are random ({pattern})."


def _lengths(lengths: Sequence[int]) -> str:
    if min(lengths) == max(lengths):
        return f"{lengths[0]:,} tokens"
    return f"{min(lengths):,} to {max(lengths):,} tokens (mean {fmean(lengths):,.0f})"


def timed(workload: Workload, times: Iterator[float]) -> Workload:
    sessions = (Session(at_s, session.turns) for session, at_s in zip(workload.sessions, times, strict=False))
    return replace(workload, sessions=tuple(sessions))


def _invented(recipe: WorkloadSpec, rng: random.Random) -> Iterator[Session]:
    names, left = itertools.count(recipe.prefixes), recipe.requests or _REQUESTS.get(recipe.scenario, _USUAL_REQUESTS)
    chat, shared = recipe.scenario == "chat", recipe.prefix_len or 0
    if recipe.scenario == "shared-prefix" and recipe.prefix_len is None:
        shared = recipe.input_len * 3 // 4
    own = recipe.input_len if chat else recipe.input_len - shared
    if own < 1:
        raise SetupError(f"--prefix-len is {shared}, which leaves nothing of --input-len {recipe.input_len}. Lower it.")

    def span(mean: int, scale: float) -> PromptSegment:
        return PromptSegment(next(names), _scaled(mean, scale * (1 + recipe.length_spread * rng.uniform(-1, 1))))

    while left:
        prefix = PromptSegment(rng.randrange(recipe.prefixes), _scaled(shared, recipe.input_scale))
        history, calls = [prefix] if shared else [], []
        for _ in range(min(left, recipe.turns if chat else 1)):
            history += [span(own, recipe.input_scale), span(recipe.output_len, recipe.output_scale)]
            calls.append(Turn(tuple(history[:-1]), history[-1]))
        left -= len(calls)
        yield Session(0.0, tuple(calls))


def _replayed(rows: Sequence[Row], recipe: WorkloadSpec) -> Iterator[Session]:
    names, hashed = itertools.count(), dict[int, int]()
    for row in rows:
        length, prompt, start = _scaled(row.input_len, recipe.input_scale), [], 0
        for index, hash_id in enumerate(row.hash_ids, 1):
            if (end := min(length, round(index * HASH_BLOCK_TOKENS * recipe.input_scale))) > start:
                if hash_id not in hashed:
                    hashed[hash_id] = next(names)
                prompt.append(PromptSegment(hashed[hash_id], end - start))
                start = end
        if start < length:
            prompt.append(PromptSegment(next(names), length - start))
        answer = PromptSegment(next(names), _scaled(row.output_len, recipe.output_scale))
        yield Session(row.at_s * recipe.time_scale, (Turn(tuple(prompt), answer),))


def _scaled(length: int, scale: float) -> int:
    return max(1, round(length * scale))


def _lines(lines: Sequence[int]) -> str:
    shown = ", ".join(map(str, lines[:5])) + ", ..." * (len(lines) > 5)
    return f" (line{'s' * (len(lines) > 1)} {shown})" if lines else ""
