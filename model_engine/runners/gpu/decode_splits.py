"""Divides a step's decodes into attention's work items.

A request's keys fall into *segments* at fixed positions: 16 of 256 keys, and then 8 for each doubling of the context.
So 128k keys are 56 segments. A decode is either one work item, or is *split* into an item for each of its segments.
"""

import numpy as np
from numpy.typing import NDArray

SHORTEST_SEGMENT = 256
SEGMENTS_A_DOUBLING = 8

ROW, SEGMENT, FIRST_PARTIAL, ITEM_WIDTH = range(4)  # a split decode's partial results lie in a run, one a segment
WHOLE = -1  # in place of a segment


def segment_start(index: int) -> int:
    doublings = max(index // SEGMENTS_A_DOUBLING - 1, 0)
    return (index - doublings * SEGMENTS_A_DOUBLING) * (SHORTEST_SEGMENT << doublings)


class DecodeSplitter:
    """Splits only the decodes that would otherwise leave the GPU waiting: those with more than their share of keys."""

    def __init__(self, parallel_items: int, max_positions: int) -> None:
        """`parallel_items` is how many work items the device runs at once."""
        self.parallel_items = parallel_items
        starts = [0]
        while starts[-1] < max_positions:
            starts.append(segment_start(len(starts)))
        self._starts = np.array(starts)

    def most_partials(self, decodes: int) -> int:
        return min(decodes, self.parallel_items) * (len(self._starts) - 1)

    def most_items(self, decodes: int) -> int:
        return decodes + self.most_partials(decodes)

    def plan(self, lengths: NDArray[np.int32]) -> NDArray[np.int64]:
        """The work items for decodes with so many keys each, the longest item first."""
        share = max(lengths.sum() // self.parallel_items, SHORTEST_SEGMENT)
        is_split = lengths > share
        partials = np.where(is_split, self._starts.searchsorted(lengths), 0)
        first_partials = partials.cumsum() - partials

        counts = np.maximum(partials, 1)
        rows = np.arange(len(lengths)).repeat(counts)
        segments = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        ends = np.where(is_split[rows], self._starts[segments + 1], lengths[rows])
        sizes = np.minimum(ends, lengths[rows]) - self._starts[segments]
        items = np.stack([rows, np.where(is_split[rows], segments, WHOLE), first_partials[rows]], axis=1)
        return items[np.argsort(-sizes, kind="stable")]
