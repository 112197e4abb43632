"""CUDA graphs of a step. A batch is padded to the next bucket, so that a few graphs serve every size."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import torch

from model_engine.runners.gpu.batch import GpuBatch, LaunchShape
from model_engine.runners.gpu.stream import Stream
from serving_core.scheduling.config import SchedulerConfig

Step = Callable[[], None]
RecordGraph = Callable[[Step], Step]  # gives a step that repeats the same device work, at the same addresses


# A step with more takes the device longer than the host takes to launch it kernel by kernel.
_MOST_TOKENS, _MOST_PROMPTS = 512, 8


@dataclass(frozen=True)
class Bucket:
    rows: int
    samples: int
    launch_shape: LaunchShape


class Buckets:
    def __init__(self, scheduler_config: SchedulerConfig) -> None:
        max_num_seqs, most = scheduler_config.max_num_seqs, min(_MOST_TOKENS, scheduler_config.batch_tokens)
        self._decoding = [
            Bucket(rows, rows, LaunchShape(rows, 0, 0, padded=True)) for rows in sizes_up_to(max_num_seqs)
        ]
        self._mixed = [
            Bucket(
                rows, min(rows, max_num_seqs), LaunchShape(min(rows, max_num_seqs), _MOST_PROMPTS, rows, padded=True)
            )
            for rows in sizes_up_to(most)
            if rows >= min(16, most)
        ]

    def largest_first(self) -> list[Bucket]:
        return sorted(self._decoding + self._mixed, key=lambda bucket: -bucket.rows)

    def largest_of_each_kind(self) -> list[Bucket]:
        return [self._mixed[-1], self._decoding[-1]]

    def of(self, batch: GpuBatch) -> Bucket | None:
        prompts = batch.summary.prompts
        fitting = self._mixed if prompts else self._decoding
        index = bisect.bisect_left(fitting, batch.tokens, key=lambda bucket: bucket.rows)
        return fitting[index] if index < len(fitting) and prompts <= _MOST_PROMPTS else None


def sizes_up_to(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24 ... 64, 80 ... 128, 160 ... up to `most`."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        sizes.append(min(most, 2 * size if size < 8 else size + max(8, 1 << size.bit_length() - 3)))
    return sizes


def cuda_recorder(stream: Stream) -> RecordGraph:
    pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their scratch memory

    def record(step: Step) -> Step:
        step()  # what compiles or allocates on first use cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream.cuda, capture_error_mode="thread_local"):  # UCX has threads too
            step()
        return graph.replay

    return record
