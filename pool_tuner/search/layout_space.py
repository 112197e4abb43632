"""The layouts that the search may try: where it starts, and each layout's neighbours."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pool_tuner.layout import Layout
from pool_tuner.search.goodput import GoodputEvaluator
from serving_core.cost_model.capacity import StepWork
from serving_core.sharding import ParallelConfig

_MIN_BUDGET = 8  # tokens in a step


@dataclass(frozen=True)
class LayoutSpace:
    """The layouts that fit on some devices."""

    evaluator: GoodputEvaluator
    devices: int

    def ratios(self) -> list[Layout]:
        """Every division of the devices into a prefill and a decode pool, at every pair of profiled degrees."""
        layouts = []
        for prefill_degree, decode_degree in itertools.product(self._degrees(), repeat=2):
            prefill_ranks = self._ranks(prefill_degree)
            for prefill in range(1, self.devices // prefill_ranks + 1):
                decode = (self.devices - prefill * prefill_ranks) // self._ranks(decode_degree)
                if decode:
                    layout = Layout(prefill, decode, split="always")
                    layouts.append(replace(layout, prefill_degree=prefill_degree, decode_degree=decode_degree))
        return layouts

    def unified(self) -> list[Layout]:
        """Only unified workers, with default limits, at each profiled degree that fits."""
        layouts = [Layout(unified=self.devices // self._ranks(each), decode_degree=each) for each in self._degrees()]
        return [layout for layout in layouts if layout.unified]

    def mixed(self, best_split: Layout) -> list[Layout]:
        """The ratio of `best_split`, with a quarter and with half of the workers made unified."""
        prefill_ranks = self._ranks(best_split.prefill_degree)
        decode_ranks = self._ranks(best_split.decode_degree)
        num_workers = self.devices // decode_ranks
        quarter = max(1, num_workers // 4)
        half = min(num_workers // 2, num_workers - 2)

        layouts = []
        for unified in sorted({quarter, half}):
            devices_left = self.devices - unified * decode_ranks
            prefill = max(1, round(best_split.prefill * devices_left / self.devices))
            prefill = min(prefill, (devices_left - decode_ranks) // prefill_ranks)  # leave one decode worker
            if unified > 0 and prefill > 0:
                layout = Layout(
                    prefill=prefill,
                    decode=(devices_left - prefill * prefill_ranks) // decode_ranks,
                    unified=unified,
                    max_mixed_tokens=self.budget_within_tpot(best_split.decode_degree),
                    prefill_degree=best_split.prefill_degree,
                    decode_degree=best_split.decode_degree,
                )
                layouts.append(layout)
        return layouts

    def neighbours(self, layout: Layout) -> Iterator[Layout]:
        """The layouts that differ from this one in one respect."""
        yield from self._with_other_budgets(layout)
        yield from self._with_smaller_batches(layout)
        if layout.family == "split":
            yield replace(layout, split="auto")
        if layout.prefill:
            yield from self._with_one_worker_moved(layout)

    def budget_within_tpot(self, degree: ParallelConfig | None) -> int | None:
        """The largest power of two at which a full step of the usual work meets the TPOT. None means the default."""
        step = self.evaluator.profile.at(degree).step
        mean_work = self.evaluator.mean_work
        tpot_s = self.evaluator.targets.tpot_s
        default = self.evaluator.profile.sizes.batch_tokens

        one_decode = StepWork(tokens=1, decode_kv_tokens=1, sampled_tokens=1)
        if step.of(one_decode) > tpot_s:
            return None  # no budget would help
        budget = default
        while budget > _MIN_BUDGET and step.of(mean_work.times(budget / mean_work.tokens)) > tpot_s:
            budget = _power_of_two_below(budget)
        return budget if budget < default else None

    def _with_other_budgets(self, layout: Layout) -> Iterator[Layout]:
        profile = self.evaluator.profile
        default = profile.sizes.batch_tokens
        config = layout.scheduler_config("decode" if layout.prefill else "unified", profile)
        factors = (0.5, 2) if layout.prefill else (0.5, 0.75, 1.5, 2)
        for factor in factors:
            budget = round(config.batch_tokens * factor)
            if _MIN_BUDGET <= budget <= default:
                yield replace(layout, max_batch_tokens=budget if budget < default else None)
            mixed_tokens = round(config.mixed_tokens * factor)
            if layout.prefill and layout.split == "auto" and _MIN_BUDGET <= mixed_tokens <= config.batch_tokens:
                yield replace(layout, max_mixed_tokens=mixed_tokens)

    def _with_smaller_batches(self, layout: Layout) -> Iterator[Layout]:
        """A batch limit keeps steps short, at the price of a queue. It can only matter near the batch that is run."""
        config = layout.scheduler_config("decode" if layout.prefill else "unified", self.evaluator.profile)
        bound = self.evaluator.throughput_bound(layout)
        streams = bound.rate * self.evaluator.mean_work.sampled_tokens * bound.step_s
        streams_per_worker = streams / (layout.decode + layout.unified)
        for batch_size in {math.ceil(streams_per_worker), math.ceil(1.5 * streams_per_worker)}:
            if 0 < batch_size < config.max_num_seqs:
                yield replace(layout, max_batch_size=batch_size)

    def _with_one_worker_moved(self, layout: Layout) -> Iterator[Layout]:
        pools = [role for role, count in layout.counts.items() if count]
        for source, target in itertools.permutations(pools, 2):
            counts = layout.counts
            counts[source] -= 1
            counts[target] += 1
            moved = replace(layout, prefill=counts["prefill"], decode=counts["decode"], unified=counts["unified"])
            fits = moved.devices(self.evaluator.profile) <= self.devices
            if fits and moved.decode and moved.family == layout.family:
                yield moved

    def _degrees(self) -> list[ParallelConfig | None]:
        """None stands for the profile's first degree, as it does in a layout."""
        return [None, *self.evaluator.profile.degrees[1:]]

    def _ranks(self, degree: ParallelConfig | None) -> int:
        return self.evaluator.profile.at(degree).degree.ranks


def _power_of_two_below(value: int) -> int:
    return 1 << ((value - 1).bit_length() - 1)
