"""A short workload that stands for a long one."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pool_tuner.workloads.scenarios import timed
from pool_tuner.workloads.workload import PromptSegment, Session, Turn, Workload

_SLICE = 16  # visits in a row. More would keep more of a burst, and less of the variety.
_TRIES = 64
_QUANTILES = (0.25, 0.5, 0.75, 0.85, 0.88, 0.9, 0.92, 0.95)  # dense where attainment is decided


def sample(whole: Workload, requests: int, warm_up: float = 0.0) -> Workload:
    """About so many requests that are like `whole`: short slices from across it, or else copies that share nothing.

    The first `warm_up` of them are a sample of their own, so that the rest is like the whole without them.
    """
    wanted = max(2, round(requests * len(whole.sessions) / whole.requests))
    sessions, count, lead = whole.sessions, len(whole.sessions), int(warm_up * wanted)
    picks = [(-1 - lap, index) for lap, index in _picks(sessions, lead)] + _picks(sessions, wanted - lead)
    mean_gap_s = sessions[-1].at_s / max(1, count - 1) or 1.0
    gaps = [sessions[index].at_s - sessions[index - 1].at_s if index else mean_gap_s for _, index in picks[1:]]
    # What many visits share, such as a system prompt, goes on being shared.
    firsts = [session.turns[0].prompt[0].name for session in sessions]
    common = {name for name, same in itertools.groupby(sorted(firsts)) if len(list(same)) > max(1, count // 20)}
    names = 1 + max(span.name for call in whole.turns() for span in (*call.prompt, call.answer))

    def copied(call: Turn, lap: int) -> Turn:
        *prompt, answer = (
            span if span.name in common else PromptSegment(span.name + lap * names, span.length)
            for span in (*call.prompt, call.answer)
        )
        return Turn(tuple(prompt), answer)

    chosen = (Session(0, tuple(copied(call, lap) for call in sessions[index].turns)) for lap, index in picks)
    times = itertools.accumulate(gaps if any(gaps) else [1.0] * len(gaps), initial=0.0)
    return timed(replace(whole, sessions=tuple(chosen)), times)


def _picks(sessions: Sequence[Session], wanted: int) -> list[tuple[int, int]]:
    """Laps and indices. Of some evenly spaced sets of slices, it takes the one whose lengths are most like all."""
    if not 0 < wanted < len(sessions):
        return [divmod(index, len(sessions)) for index in range(wanted)]
    lengths = np.array([(session.turns[-1].input_len, session.turns[-1].output_len) for session in sessions])
    traits = np.column_stack([lengths > bound for bound in np.quantile(lengths, _QUANTILES, axis=0)])
    traits = np.column_stack([traits, lengths / lengths.mean(axis=0)])
    order, slices, skipped = np.arange(wanted), -(-wanted // _SLICE), len(sessions) - wanted
    tries = (order + ((order // _SLICE + (n + 0.5) / _TRIES) * skipped / slices).astype(int) for n in range(_TRIES))
    usual = traits.mean(axis=0)
    best = min(tries, key=lambda indices: float(np.square(traits[indices].mean(axis=0) - usual).sum()))
    return [(0, int(index)) for index in best]
