"""What penalties, biases and `min_tokens` need to know of each request, kept on the model's device.

With it, the sampling kernel processes a request's logits by itself, on a GPU inside the step's CUDA
graph. All of it follows from the request's settings and tokens, so a request that has lost its row is
simply written again.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from model_engine.runners.gpu.stream import Stream
from serving_core.logits.processors import Mask
from serving_core.request import Request

# An entry of `token_counts` is the sum of three flags and of IN_OUTPUT for each time that the token
# has been generated.
IS_STOP = 1
HAS_BIAS = 2
IN_PROMPT = 4
IN_OUTPUT = 8


class LogitsState:
    """A row for each request that has a logits processor, and a step's buffers for processing.

    Nothing is read before it is written, so on a CPU only the rows in use take memory.
    """

    def __init__(self, rows: int, vocab_size: int, stream: Stream) -> None:
        self._stream = stream
        self._vocab_size = vocab_size
        device = stream.device
        # These two are indexed by a request's row. A bias counts only where the token has HAS_BIAS.
        self.token_counts = torch.empty(rows, vocab_size, dtype=torch.int32, device=device)
        self.biases = torch.empty(rows, vocab_size, device=device)
        # These two are indexed by the step's sample. `processed` is the GPU kernel's scratch.
        self.masks = torch.empty(rows, -(-vocab_size // 8), dtype=torch.uint8, device=device)
        self.processed = torch.empty(rows, vocab_size, device=device)

    def reset_row(self, row: int, request: Request) -> None:
        """Queue the writes of all that is fixed for the request. None of its answer is counted yet."""
        sampling = request.sampling
        upload = self._stream.upload
        flags = np.zeros(self._vocab_size, np.int8)
        if sampling.repetition_penalty != 1:
            flags[request.tokens[: request.answer_start]] = IN_PROMPT
        flags[list(sampling.stop_token_ids)] |= IS_STOP
        if sampling.logit_bias:
            tokens, amounts = zip(*sampling.logit_bias, strict=True)
            flags[list(tokens)] |= HAS_BIAS
            self.biases[row].index_copy_(0, upload(np.array(tokens)), upload(np.array(amounts, np.float32)))
        self.token_counts[row].copy_(upload(flags))

    def count(self, row: int, token_ids: Sequence[int]) -> None:
        """Queue one more count of each of these tokens. A decode's own token is counted by the sampling kernel."""
        indices = self._stream.upload(np.array(token_ids))
        self.token_counts[row].index_add_(0, indices, torch.full_like(indices, IN_OUTPUT, dtype=torch.int32))

    def set_masks(self, masks: Mapping[int, Mask]) -> None:
        """Queue the upload of a grammar's mask for each of these samples."""
        packed = np.stack([mask[: self.masks.shape[1]] for mask in masks.values()])
        samples = self._stream.upload(np.array(list(masks)))
        self.masks.index_copy_(0, samples, self._stream.upload(packed))
