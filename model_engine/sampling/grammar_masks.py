"""Computes a step's grammar masks on several threads, while the model's layers run."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from model_engine.sampling.rows import SampleRow
from serving_core.logits.processors import Mask
from serving_core.request import Request

# llguidance lets go of the GIL for a mask. Past this many threads, the Python around it is the limit.
_MAX_THREADS = 4

_IndexedRows = list[tuple[int, SampleRow]]


class MaskThreads:
    """Its threads start with the first masks."""

    def __init__(self) -> None:
        self._num_threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._threads = ThreadPoolExecutor(self._num_threads, "grammar")

    def start(self, rows: Mapping[int, SampleRow], last_tokens: Sequence[int] = ()) -> Callable[[], dict[int, Mask]]:
        """Returns a function that waits for the masks, by their rows' keys.

        `last_tokens` are those that the step before has sampled, if any row continues from one.
        """
        by_request = defaultdict[Request | None, _IndexedRows](list)
        for index, row in rows.items():
            by_request[row.request].append((index, row))
        shares: list[_IndexedRows] = [[] for _ in range(self._num_threads)]
        for number, own_rows in enumerate(by_request.values()):  # one request's rows share a matcher
            shares[number % self._num_threads] += own_rows
        futures = [self._threads.submit(_compute, share, last_tokens) for share in shares if share]

        def wait() -> dict[int, Mask]:
            masks: dict[int, Mask] = {}
            for future in futures:
                masks |= future.result()
            return masks

        return wait


def _compute(rows: _IndexedRows, last_tokens: Sequence[int]) -> dict[int, Mask]:
    return {index: row.grammar_mask(last_tokens) for index, row in rows}
