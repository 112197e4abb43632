"""The highest rate that a layout could keep up with, were requests all alike and evenly spaced.

A simulation of some hundred requests can end before a slowly growing queue shows, so no rate above this is believed.
"""

from dataclasses import dataclass

from pool_tuner.layout import Layout
from pool_tuner.profile import Profile
from serving_core.pool_sizing import Mix, Pace, highest


@dataclass(frozen=True)
class Ceiling:
    rate: float
    pool: str  # that sets it, or "link"
    step_s: float  # of a worker that decodes, at that rate


def ceiling_of(layout: Layout, profile: Profile, request: Mix, gap_s: float) -> Ceiling:
    sizes, crowded = profile.sizes, len(layout.roles) > 1

    def step_s(mix: Mix) -> float:
        return profile.step.of(mix) * profile.crowding.factor(mix, crowded)

    def pace(role: str) -> Pace:
        limits, slots = layout.limits(role, sizes), sizes.blocks * sizes.block_size
        return Pace(step_s, limits.batch_tokens, limits.mixed_tokens, limits.seats, slots, gap_s)

    role, others = "unified" if layout.unified > layout.decode else "decode", layout.decode + layout.unified
    prefills, decoder = layout.prefill * pace("prefill").headroom(request.prompts), pace(role)

    def each_decoder(rate: float) -> Mix:
        """What the prefill pool cannot take is left to the others."""
        return request.decodes.times(rate / others).plus(request.prompts, max(0.0, rate - prefills) / others)

    rates = {role: highest(lambda rate: decoder.keeps_up(each_decoder(rate)))}
    if layout.prefill and layout.split == "always":
        rates["prefill"] = prefills
        if transfer_s := request.prompts.tokens * profile.overheads.transfer_s:
            rates["link"] = min(layout.prefill, others) / transfer_s
    pool = min(reversed(rates), key=rates.__getitem__)
    return Ceiling(rates[pool], pool, min(gap_s, decoder.period_s(each_decoder(rates[role]))))
