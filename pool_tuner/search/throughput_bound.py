"""The highest rate that a layout could keep up with, were requests all alike and evenly spaced.

A simulation of some hundred requests can end before a slowly growing queue shows, so no rate above this is believed.
"""

from dataclasses import dataclass

from pool_tuner.layout import Layout
from pool_tuner.profiling.profile import Profile
from serving_core.cost_model.capacity import StepWork, WorkerCapacity, largest_satisfying


@dataclass(frozen=True)
class ThroughputBound:
    rate: float
    pool: str  # that sets it, or "link"
    step_s: float  # of a worker that decodes, at that rate
    kv_is_full: bool  # there, which is what bounds its batch


def throughput_bound_of(layout: Layout, profile: Profile, request: StepWork, tpot_s: float) -> ThroughputBound:
    crowded = len(layout.roles) > 1

    def pace(role: str) -> WorkerCapacity:
        """A pipeline is like one stage of it, with that stage's share of the streams and of the gap."""
        limits, worker = layout.scheduler_config(role, profile), layout.worker_profile(role, profile)
        max_num_seqs, slots = (
            max(1, most // worker.pp) for most in (limits.max_num_seqs, worker.sizes.blocks * limits.block_size)
        )

        def step_s(mix: StepWork) -> float:
            return worker.step.of(mix) * profile.crowding.factor(mix, crowded) / worker.pp

        return WorkerCapacity(step_s, limits.batch_tokens, limits.mixed_tokens, max_num_seqs, slots, tpot_s / worker.pp)

    role, others = "unified" if layout.unified > layout.decode else "decode", layout.decode + layout.unified
    prefills, decoder = layout.prefill * pace("prefill").headroom(request.prompts), pace(role)

    def each_decoder(rate: float) -> StepWork:
        """What the prefill pool cannot take is left to the others."""
        return request.decodes.times(rate / others).plus(request.prompts, max(0.0, rate - prefills) / others)

    rates = {role: largest_satisfying(lambda rate: decoder.keeps_up(each_decoder(rate)))}
    if layout.prefill and layout.split == "always":
        rates["prefill"] = prefills
        if transfer_s := request.prompts.tokens * layout.worker_profile("prefill", profile).overheads.transfer_s:
            rates["link"] = min(layout.prefill, others) / transfer_s
    pool = min(reversed(rates), key=rates.__getitem__)
    fullest = each_decoder(rates[role])
    step_s = min(tpot_s, layout.worker_profile(role, profile).pp * decoder.period_s(fullest))
    return ThroughputBound(rates[pool], pool, step_s, pool == role and decoder.is_short_of_slots(fullest))
