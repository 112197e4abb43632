"""Says in words whether splitting pays, and what limits a layout."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from pool_tuner.layout import Layout
from pool_tuner.report.results import ATTAINMENT
from pool_tuner.report.terminal import number
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import CLOSE, Candidate
from pool_tuner.simulation.cluster import Simulated


def on_splitting(ranking: Sequence[Candidate]) -> str:
    unified = next((each for each in ranking if each.layout.family == "unified"), None)
    split = next((each for each in ranking if each.layout.family != "unified"), None)
    if unified is None:
        return "No unified layout was simulated, so it is not known whether splitting pays."
    if not ranking[0].goodput:
        return "No layout meets these targets at any rate, so they are ranked by the rate that they keep up with."
    if split is None:
        return "Do not split: there is room for only one worker."
    both = f"{split.layout.name} gives {number(split.goodput)} requests/s, "
    both += f"and {unified.layout.name} {number(unified.goodput)}"
    if split.goodput <= unified.goodput:
        return f"Do not split: {both}."
    if split.goodput <= unified.goodput * (1 + CLOSE):
        return f"Splitting gains no more than the search's precision: {both}."
    return f"Splitting pays: {both}" + (f" ({split.goodput / unified.goodput:.2f} times)." if unified.goodput else ".")


def on_hopeless(quiet: Simulated, judge: GoodputEvaluator) -> str:
    """From a run at a rate so low that requests hardly meet."""
    done, targets, needs = quiet.run.completed, judge.targets, []
    for name, flag, target_s in (("ttft_s", "--slo-ttft", targets.ttft_s), ("tpot_s", "--slo-tpot", targets.tpot_s)):
        reached_s = float(np.quantile([getattr(outcome, name) for outcome in done], ATTAINMENT))
        needs.append((reached_s / target_s, f"{flag} would have to be over {1e3 * reached_s:,.0f} ms"))
    missed = [need for factor, need in needs if factor > 1] or [max(needs)[1]]
    return f"One worker's speed is the limit, and more workers do not help: even when idle, {' and '.join(missed)}."


def on_swings(layout: Layout, goodput: float, judge: GoodputEvaluator) -> str | None:
    """If it is a workload's busy spells that set the goodput."""
    rate, pool = judge.through_swings(layout)
    if goodput < rate:
        return None
    cause = {"prefill": "Prefill", "decode": "Decode", "link": "The KV link"}.get(pool, "The workers' speed")
    cause = "KV memory" if pool in ("decode", "unified") and judge.ceiling(layout).kv_is_full else cause
    even = f"even traffic could be {number(judge.ceiling(layout).rate)}"
    return f"{cause} is the limit: above {number(rate)} requests/s it falls behind in the busy spells ({even})."


def on_bottleneck(layout: Layout, rate: float, overloaded: Simulated, judge: GoodputEvaluator) -> str:
    """From a run at `rate`, somewhat above the goodput."""
    outcomes, targets, ceiling = overloaded.run.outcomes, judge.targets, judge.ceiling(layout)
    late = [o.stages for o in outcomes if o.stages and o.ttft_s > targets.ttft_s]
    slow = [o.stages for o in outcomes if o.stages and o.tpot_s > targets.tpot_s]
    decoders = "KV memory" if ceiling.kv_is_full else "Decode" if layout.decode else "The workers' speed"
    if max(len(late), len(slow)) < (1 - ATTAINMENT) / 2 * len(outcomes):
        names = {"prefill": "Prefill", "link": "The KV link"}
        cause, effect = names.get(ceiling.pool, decoders), "work comes faster than it is done, so queues would grow"
    elif len(late) >= len(slow):
        cause, queue_s = "Prefill" if layout.prefill else decoders, fmean(stages.queue for stages in late)
        effect = f"{len(late) / len(outcomes):.0%} of requests miss the TTFT target, after {queue_s:.2g} s in a queue"
        effect += f" and {fmean(stages.prefill for stages in late):.2g} s of computing"
    else:
        handoff_s, decode_s = fmean(stages.handoff for stages in slow), fmean(stages.decode for stages in slow)
        effect = f"{len(slow) / len(outcomes):.0%} of requests miss the TPOT target, as "
        if overloaded.preemptions > len(outcomes) / 20:
            cause, effect = "KV memory", f"{effect}streams are preempted {overloaded.preemptions:,} times"
        elif handoff_s > decode_s / 4 and overloaded.full_s * len(outcomes) > handoff_s * len(slow) / 2:
            cause, effect = decoders, f"{effect}they wait {handoff_s:.2g} s for a seat or for KV memory"
        elif handoff_s > decode_s / 4:
            cause, effect = "The KV link", f"{effect}their hand-off takes {handoff_s:.2g} s"
        elif all(outcome.split for outcome in overloaded.run.completed):
            cause, effect = "Decode", f"{effect}large batches make the steps long"
        else:
            cause, effect = decoders, f"{effect}prompts and streams share the steps"
    return f"{cause} is the limit: at {number(rate)} requests/s, {effect}."
