"""What a sampling kernel is given, without a model."""

import torch

from model_engine.runners.batch import Batch
from model_engine.runners.gpu.stream import Stream
from model_engine.sampling.logits_state import LogitsState
from model_engine.sampling.samples import Samples


def sample_plainly(kernels, logits, rows):
    """With CPU kernels, for `SampleRow`s that have no logits processor."""
    state = LogitsState(1, logits.shape[1], Stream(torch.device("cpu")))
    return kernels.sample_tokens(logits, Samples.of(rows, {}).records, Batch(1, 1, 1), state)
