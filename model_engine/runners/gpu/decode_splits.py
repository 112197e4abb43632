"""Divides a step's decodes into work items for attention, as in flash-decoding.

A request's keys fall into *segments* at fixed positions: 16 segments of 256 keys, and then 8 for each
doubling of the context. So 128k keys are 56 segments. A decode is either one work item, or is *split*
into an item for each of its segments, whose partial results are merged afterwards.
"""

import numpy as np
from numpy.typing import NDArray

SHORTEST_SEGMENT = 256
SEGMENTS_PER_DOUBLING = 8

# The columns of a work item. A split decode's partial results lie in a run, one for each segment.
ROW, SEGMENT, FIRST_PARTIAL = range(3)
ITEM_WIDTH = 3
WHOLE = -1  # the segment of an item that is a whole decode


def segment_start(index: int) -> int:
    """The position of a segment's first key."""
    doublings = max(index // SEGMENTS_PER_DOUBLING - 1, 0)
    return (index - doublings * SEGMENTS_PER_DOUBLING) * (SHORTEST_SEGMENT << doublings)


class DecodeSplitter:
    """Splits only the decodes that would keep the GPU waiting: those with more than a fair share of the keys."""

    def __init__(self, parallel_items: int, max_positions: int) -> None:
        """`parallel_items` is how many work items the device runs at once."""
        self.parallel_items = parallel_items
        starts = [0]
        while starts[-1] < max_positions:
            starts.append(segment_start(len(starts)))
        self._starts = np.array(starts)

    def most_partials(self, decodes: int) -> int:
        """No more than `parallel_items` decodes can each have more than a fair share."""
        return min(decodes, self.parallel_items) * (len(self._starts) - 1)

    def most_items(self, decodes: int) -> int:
        return decodes + self.most_partials(decodes)

    def plan(self, lengths: NDArray[np.int32]) -> NDArray[np.int32]:
        """[items, ITEM_WIDTH] for decodes with so many keys each. The longest item comes first."""
        fair_share = max(lengths.sum() // self.parallel_items, SHORTEST_SEGMENT)
        if lengths.max(initial=0) <= fair_share:  # as in most large batches
            items = np.zeros((len(lengths), ITEM_WIDTH), np.int32)
            items[:, ROW] = (-lengths).argsort(kind="stable")
            items[:, SEGMENT] = WHOLE
            return items

        # These have an entry for each decode.
        is_split = lengths > fair_share
        partials = np.where(is_split, self._starts.searchsorted(lengths), 0)
        first_partials = partials.cumsum() - partials
        item_counts = np.maximum(partials, 1)
        first_items = item_counts.cumsum() - item_counts

        # These have an entry for each item.
        rows = np.arange(len(lengths)).repeat(item_counts)
        segments = np.arange(len(rows)) - first_items[rows]
        ends = np.where(is_split[rows], self._starts[segments + 1], lengths[rows])
        sizes = np.minimum(ends, lengths[rows]) - self._starts[segments]
        items = np.stack([rows, np.where(is_split[rows], segments, WHOLE), first_partials[rows]], axis=1)
        return items[np.argsort(-sizes, kind="stable")].astype(np.int32)
