"""CUDA graphs of the decode step. A batch is padded to the next bucket, so that a few graphs serve every size."""

from collections.abc import Callable

import torch

from model_engine.device.stream import Stream

Step = Callable[[], None]
Record = Callable[[Step], Step]  # gives a step that repeats the same device work, at the same addresses


def buckets(most: int) -> list[int]:
    """1, 2, 4, 8, 16, 24 ... 64, 80 ... 128, 160 ... up to `most`."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        sizes.append(min(most, 2 * size if size < 8 else size + max(8, 1 << size.bit_length() - 3)))
    return sizes


def cuda_recorder(stream: Stream) -> Record:
    pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their scratch memory

    def record(step: Step) -> Step:
        step()  # what compiles or allocates on first use cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, stream.cuda, capture_error_mode="thread_local"):  # UCX has threads too
            step()
        return graph.replay

    return record
