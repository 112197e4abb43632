"""The five workloads, and how their timings become figures.

Every request is greedy and streamed. Prompts are random token ids, so that no cache has them.
"""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from compare.client import Completions, Timing
from harness.server_process import Failure

T = TypeVar("T")
Figures = dict[str, float]
Workload = Callable[[Completions, random.Random], Awaitable[Figures]]

# A request counts towards goodput if it meets all three.
TTFT_TARGET_S = 4.0
P95_ITL_TARGET_S = 0.150
LONGEST_GAP_TARGET_S = 1.0
ATTAINMENT = 0.9  # the share of requests that must, for a rate to hold

# The search halves this range of requests a second six times, which leaves 7% of doubt.
_RATE_RANGE = (0.25, 16.0)
_SEARCH_STEPS = 6
_GIVE_UP_BELOW_RATE = 0.45  # a trial at a lower rate takes minutes
LOWEST_RATE_TRIED = 0.42  # the third step's, after two that did not hold

_TRIAL_S = 20  # at least, so that a queue has time to build
_FEWEST_TRIAL_REQUESTS = 20


async def warm_up(server: Completions, rng: random.Random) -> None:
    await server.complete(_prompt(rng, 64), 8)


async def single(server: Completions, rng: random.Random) -> Figures:
    """One user, 128 tokens in and 128 out. The median decode rate of three requests."""
    rates = []
    for _ in range(3):
        timing = await server.complete(_prompt(rng, 128), 128)
        decode_s = timing.arrivals_s[-1] - timing.arrivals_s[0]
        rates.append(127 / decode_s)
    return {"single_tok_s": statistics.median(rates)}


async def batch(server: Completions, rng: random.Random) -> Figures:
    """32 requests at once, 128 tokens in and 128 out. The time includes their prefills."""
    prompts = [_prompt(rng, 128) for _ in range(32)]
    start_s = time.monotonic()
    await _together(server.complete(prompt, 128) for prompt in prompts)
    return {"batch_tok_s": 32 * 128 / (time.monotonic() - start_s)}


async def mixed(server: Completions, rng: random.Random) -> Figures:
    """Four users keep reading answers, while four long prompts are sent one after another."""
    short_timings: list[Timing] = []
    long_timings: list[Timing] = []
    long_prompts_done = asyncio.Event()

    async def keep_reading() -> None:
        while not long_prompts_done.is_set():
            short_timings.append(await server.complete(_prompt(rng, 16), 192))

    async def send_long_prompts(prompts: Sequence[list[int]]) -> None:
        await asyncio.sleep(2)  # until the readers are all decoding
        for prompt in prompts:
            long_timings.append(await server.complete(prompt, 1))
        long_prompts_done.set()

    long_prompts = [_prompt(rng, 1500) for _ in range(4)]
    readers = [keep_reading() for _ in range(4)]
    await _together([*readers, send_long_prompts(long_prompts)])
    return mixed_figures(short_timings, long_timings)


def mixed_figures(short_timings: Sequence[Timing], long_timings: Sequence[Timing]) -> Figures:
    """Only the gaps that overlap the long prompts count, as the calm ones would dilute them."""
    start_s = long_timings[0].sent_at_s
    end_s = long_timings[-1].arrivals_s[-1]
    gaps_s = []
    for timing in short_timings:
        for earlier_s, later_s in pairwise(timing.arrivals_s):
            if later_s > start_s and earlier_s < end_s:
                gaps_s.append(later_s - earlier_s)
    if not gaps_s:
        raise Failure("no answer was streaming while the long prompts were computed")
    return {
        "mixed_p99_itl_ms": 1e3 * percentile(gaps_s, 0.99),
        "mixed_ttft_ms": 1e3 * statistics.median(timing.ttft_s for timing in long_timings),
    }


async def chat(server: Completions, rng: random.Random) -> Figures:
    """Four conversations of four turns, which share a system prompt of 512 tokens."""
    system_prompt = _prompt(rng, 512)
    later_ttfts_s = []  # of all turns but the first, so that a prefix cache can help each one

    async def converse(turns: Sequence[tuple[list[int], float]]) -> None:
        prompt = system_prompt
        for index, (message, think_s) in enumerate(turns):
            await asyncio.sleep(think_s)
            prompt = prompt + message
            timing = await server.complete(prompt, 32)
            if index > 0:
                later_ttfts_s.append(timing.ttft_s)

    conversations = []
    for _ in range(4):
        conversations.append([(_prompt(rng, 64), rng.uniform(0, 2)) for _ in range(4)])
    await _together(converse(turns) for turns in conversations)
    return {"chat_ttft_ms": 1e3 * statistics.median(later_ttfts_s)}


@dataclass(frozen=True)
class TrialRequest:
    """One request of a goodput trial, which is sent `at_s` after the trial starts."""

    at_s: float
    input_len: int
    output_len: int


async def goodput(server: Completions, rng: random.Random) -> Figures:
    """The highest rate of Poisson arrivals at which enough requests meet the targets."""

    async def send(request: TrialRequest, prompt: list[int]) -> Timing:
        await asyncio.sleep(request.at_s)
        return await server.complete(prompt, request.output_len)

    async def holds(rate: float) -> bool:
        requests = plan_trial(rate)
        timings = await _together(send(each, _prompt(rng, each.input_len)) for each in requests)
        met = [timing for timing in timings if meets_targets(timing)]
        return len(met) >= ATTAINMENT * len(timings)

    return {"goodput_req_s": await highest_rate(holds)}


def plan_trial(rate: float) -> list[TrialRequest]:
    """The same lengths and pattern of arrivals for every server and round, at exactly this mean rate."""
    rng = random.Random(0)
    count = max(_FEWEST_TRIAL_REQUESTS, round(_TRIAL_S * rate))
    unscaled = []
    at_s = 0.0
    for _ in range(count):
        at_s += rng.expovariate(1)
        unscaled.append(TrialRequest(at_s, rng.randint(128, 768), rng.randint(32, 96)))
    stretch = count / rate / at_s
    return [TrialRequest(each.at_s * stretch, each.input_len, each.output_len) for each in unscaled]


def meets_targets(timing: Timing) -> bool:
    gaps_s = timing.gaps_s or [0.0]  # an answer that came in one event has no gap
    return (
        timing.ttft_s <= TTFT_TARGET_S
        and percentile(gaps_s, 0.95) <= P95_ITL_TARGET_S
        and max(gaps_s) <= LONGEST_GAP_TARGET_S
    )


async def highest_rate(holds: Callable[[float], Awaitable[bool]]) -> float:
    """Bisects on a log scale. Returns 0 if not even `LOWEST_RATE_TRIED` holds."""
    low, high = _RATE_RANGE
    best = 0.0
    for _ in range(_SEARCH_STEPS):
        rate = math.sqrt(low * high)
        if await holds(rate):
            low = rate
            best = rate
        else:
            high = rate
        if high < _GIVE_UP_BELOW_RATE:
            break
    return best


def percentile(values: Sequence[float], share: float) -> float:
    """The least value with more than `share` of them at or below it. Nothing is interpolated."""
    return sorted(values)[int(share * len(values))]


def _prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(1000, 30000) for _ in range(length)]  # none of these ids is special


async def _together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs them all at once. The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


WORKLOADS: dict[str, Workload] = {
    "single": single,
    "batch": batch,
    "mixed": mixed,
    "chat": chat,
    "goodput": goodput,
}
