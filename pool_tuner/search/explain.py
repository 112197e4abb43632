"""Says in words whether splitting pays, and what limits a layout."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from pool_tuner.layout import Layout
from pool_tuner.report.results import ATTAINMENT, Stages
from pool_tuner.report.terminal import number
from pool_tuner.search.goodput import GoodputEvaluator
from pool_tuner.search.layout_search import PRECISION, Candidate
from pool_tuner.simulation.cluster import Simulated
from serving_core.slo import SLO

_BOTTLENECK_NAMES = {"prefill": "Prefill", "decode": "Decode", "link": "The KV link", "unified": "The workers' speed"}


def explain_splitting(ranking: Sequence[Candidate]) -> str:
    unified = next((each for each in ranking if each.layout.family == "unified"), None)
    split = next((each for each in ranking if each.layout.family != "unified"), None)
    if unified is None:
        return "No unified layout was simulated, so it is not known whether splitting pays."
    if not ranking[0].goodput:
        return "No layout meets these targets at any rate, so they are ranked by the rate that they keep up with."
    if split is None:
        return "Do not split: there is room for only one worker."
    comparison = (
        f"{split.layout.name} gives {number(split.goodput)} requests/s, "
        f"and {unified.layout.name} {number(unified.goodput)}"
    )
    if split.goodput <= unified.goodput:
        return f"Do not split: {comparison}."
    if split.goodput <= unified.goodput * (1 + PRECISION):
        return f"Splitting gains no more than the search's precision: {comparison}."
    if not unified.goodput:
        return f"Splitting pays: {comparison}."
    return f"Splitting pays: {comparison} ({split.goodput / unified.goodput:.2f} times)."


def explain_unreachable_targets(idle: Simulated, targets: SLO) -> str:
    """`idle` is a run at a rate so low that requests hardly overlap."""
    completed = idle.run.completed
    latencies = [
        ("--slo-ttft", targets.ttft_s, [outcome.ttft_s for outcome in completed]),
        ("--slo-tpot", targets.tpot_s, [outcome.tpot_s for outcome in completed]),
    ]
    needs = []  # the latency as a multiple of its target, and the target that it would take
    for flag, target_s, values_s in latencies:
        reached_s = float(np.quantile(values_s, ATTAINMENT))
        needs.append((reached_s / target_s, f"{flag} would have to be over {1e3 * reached_s:,.0f} ms"))
    _, worst = max(needs)
    missed = [need for multiple, need in needs if multiple > 1] or [worst]
    return f"One worker's speed is the limit, and more workers do not help: even when idle, {' and '.join(missed)}."


def explain_bursts(layout: Layout, goodput: float, evaluator: GoodputEvaluator) -> str | None:
    """None unless it is the workload's bursts that set the goodput."""
    rate, bottleneck = evaluator.burst_limit(layout)
    if goodput < rate:
        return None
    bound = evaluator.throughput_bound(layout)
    if bottleneck in ("decode", "unified") and bound.kv_is_full:
        cause = "KV memory"
    else:
        cause = _BOTTLENECK_NAMES[bottleneck or "unified"]
    return (
        f"{cause} is the limit: above {number(rate)} requests/s it falls behind in the busy spells "
        f"(even traffic could be {number(bound.rate)})."
    )


def explain_overload(layout: Layout, rate: float, overloaded: Simulated, evaluator: GoodputEvaluator) -> str:
    """`overloaded` is a run at `rate`, which is somewhat above the goodput."""
    outcomes = overloaded.run.outcomes
    targets = evaluator.targets
    bound = evaluator.throughput_bound(layout)
    missed_ttft = [each.stages for each in outcomes if each.stages and each.ttft_s > targets.ttft_s]
    missed_tpot = [each.stages for each in outcomes if each.stages and each.tpot_s > targets.tpot_s]
    decode_cause = _BOTTLENECK_NAMES["decode" if layout.decode else "unified"]
    if bound.kv_is_full:
        decode_cause = "KV memory"

    few_misses = (1 - ATTAINMENT) / 2 * len(outcomes)
    if len(missed_ttft) < few_misses and len(missed_tpot) < few_misses:
        cause = _BOTTLENECK_NAMES[bound.bottleneck] if bound.bottleneck in ("prefill", "link") else decode_cause
        effect = "work comes faster than it is done, so queues would grow"
    elif len(missed_ttft) >= len(missed_tpot):
        cause = "Prefill" if layout.prefill else decode_cause
        queue_s = fmean(stages.queue for stages in missed_ttft)
        prefill_s = fmean(stages.prefill for stages in missed_ttft)
        effect = (
            f"{len(missed_ttft) / len(outcomes):.0%} of requests miss the TTFT target, "
            f"after {queue_s:.2g} s in a queue and {prefill_s:.2g} s of computing"
        )
    else:
        cause, reason = _why_tpot_is_missed(missed_tpot, overloaded, decode_cause)
        effect = f"{len(missed_tpot) / len(outcomes):.0%} of requests miss the TPOT target, as {reason}"
    return f"{cause} is the limit: at {number(rate)} requests/s, {effect}."


def _why_tpot_is_missed(missed: Sequence[Stages], overloaded: Simulated, decode_cause: str) -> tuple[str, str]:
    """The bottleneck's name, and how it shows."""
    num_requests = len(overloaded.run.outcomes)
    if overloaded.preemptions > num_requests / 20:
        return "KV memory", f"streams are preempted {overloaded.preemptions:,} times"

    handoff_s = fmean(stages.handoff for stages in missed)
    decode_s = fmean(stages.decode for stages in missed)
    if handoff_s > decode_s / 4:
        total_wait_for_admission_s = overloaded.full_s * num_requests
        if total_wait_for_admission_s > handoff_s * len(missed) / 2:
            return decode_cause, f"they wait {handoff_s:.2g} s for a batch slot or for KV memory"
        return "The KV link", f"their hand-off takes {handoff_s:.2g} s"

    if all(outcome.split for outcome in overloaded.run.completed):
        return "Decode", "large batches make the steps long"
    return decode_cause, "prompts and streams share the steps"
