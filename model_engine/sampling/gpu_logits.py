"""What penalties, biases and `min_tokens` need to know of each request, kept on the GPU.

With it, the sampling kernel processes a request's logits by itself, inside the step's CUDA graph.
All of it follows from the request's settings and tokens, so a request that has lost its row is
simply written again.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from model_engine.runners.gpu.stream import Stream
from serving_core.logits.processors import Mask
from serving_core.request import Request

# An entry of `token_counts` is the sum of two flags and of IN_OUTPUT for each time that the token
# has been generated.
IS_STOP = 1
IN_PROMPT = 2
IN_OUTPUT = 4


@dataclass
class _Row:
    index: int
    counted: int  # how many of the request's leading tokens the row has


class LogitsState:
    """A row for each recent request that has a logits processor, and a step's buffers for processing."""

    def __init__(self, rows: int, vocab_size: int, stream: Stream) -> None:
        self._stream = stream
        self._vocab_size = vocab_size
        self._rows = OrderedDict[Request, _Row]()  # least recently used first
        device = stream.device
        # These two are indexed by a request's row.
        self.token_counts = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device)
        self.biases = torch.zeros(rows, vocab_size, device=device)
        # These two are indexed by the step's sample. `processed` is the kernel's scratch.
        self.masks = torch.zeros(rows, -(-vocab_size // 8), dtype=torch.uint8, device=device)
        self.processed = torch.empty(rows, vocab_size, device=device)

    def update(self, requests: Sequence[Request]) -> dict[Request, int]:
        """Queue the writes that count these requests' new tokens. Returns each request's row."""
        for request in requests:  # first, so that none of them loses its row to another
            if request in self._rows:
                self._rows.move_to_end(request)
        flat_indices: list[int] = []
        for request in requests:
            row = self._rows.get(request) or self._assign_row(request)
            flat_indices += [row.index * self._vocab_size + token for token in request.tokens[row.counted :]]
            row.counted = len(request.tokens)
        if flat_indices:
            indices = self._stream.upload(np.array(flat_indices))
            increments = torch.full_like(indices, IN_OUTPUT, dtype=torch.int32)
            self.token_counts.view(-1).index_add_(0, indices, increments)
        return {request: self._rows[request].index for request in requests}

    def set_masks(self, masks: dict[int, Mask]) -> None:
        """Queue the upload of a grammar's mask for each of these samples."""
        packed = np.stack([mask[: self.masks.shape[1]] for mask in masks.values()])
        samples = self._stream.upload(np.array(list(masks)))
        self.masks.index_copy_(0, samples, self._stream.upload(packed))

    def _assign_row(self, request: Request) -> _Row:
        """Take a free row, or the least recently used, and write all that is fixed for the request."""
        index = len(self._rows)
        if index == len(self.token_counts):
            _, evicted = self._rows.popitem(last=False)
            index = evicted.index
        sampling = request.sampling
        upload = self._stream.upload
        row = _Row(index, counted=request.prompt_len - sampling.num_resumed_tokens)
        self._rows[request] = row

        flags = np.zeros(self._vocab_size, np.int8)
        if sampling.repetition_penalty != 1:
            flags[request.tokens[: row.counted]] = IN_PROMPT
        flags[list(sampling.stop_token_ids)] += IS_STOP
        self.token_counts[index].copy_(upload(flags))

        self.biases[index].zero_()
        if sampling.logit_bias:
            tokens, amounts = zip(*sampling.logit_bias, strict=True)
            self.biases[index].index_copy_(0, upload(np.array(tokens)), upload(np.array(amounts, np.float32)))
        return row
