"""What penalties, biases and `min_tokens` need to know of each request, kept on the device.

With it the sampling kernel adjusts a request's logits by itself, inside the step's graph. All of it follows from the
request's settings and tokens, so a request that has lost its row is simply written again.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from model_engine.runners.gpu.stream import Stream
from serving_core.logits.processors import Mask
from serving_core.request import Request

IS_STOP, IN_PROMPT, IN_ANSWER = 1, 2, 4  # a token's tally is their sum, with the last as often as it is in the answer


@dataclass
class _Row:
    index: int
    counted: int  # the request's leading tokens that the row has


class LogitsState:
    """A row for each request that was adjusted lately, and the buffers in which a step's draws are adjusted."""

    def __init__(self, rows: int, vocab_size: int, stream: Stream) -> None:
        self._stream, self._vocab_size = stream, vocab_size
        self._rows = OrderedDict[Request, _Row]()  # least recently used first
        device = stream.device
        self.token_counts = torch.zeros(rows, vocab_size, dtype=torch.int32, device=device)  # by row
        self.biases = torch.zeros(rows, vocab_size, device=device)  # by row
        self.masks = torch.zeros(rows, -(-vocab_size // 8), dtype=torch.uint8, device=device)  # by draw
        self.adjusted = torch.empty(rows, vocab_size, device=device)  # by draw; the kernel's scratch

    def update(self, requests: Sequence[Request]) -> dict[Request, int]:
        """Queue what brings these requests' rows up to their tokens. Returns each one's row."""
        for request in requests:
            if request in self._rows:
                self._rows.move_to_end(request)
        answer_places: list[int] = []
        for request in requests:
            row = self._rows.get(request) or self._take_row(request)
            answer_places += [row.index * self._vocab_size + token for token in request.tokens[row.counted :]]
            row.counted = len(request.tokens)
        if answer_places:
            places = self._stream.upload(np.array(answer_places))
            self.token_counts.view(-1).index_add_(0, places, torch.full_like(places, IN_ANSWER, dtype=torch.int32))
        return {request: self._rows[request].index for request in requests}

    def set_masks(self, masks: dict[int, Mask]) -> None:
        """Queue a grammar's mask for each of these draws."""
        packed = np.stack([mask[: self.masks.shape[1]] for mask in masks.values()])
        self.masks.index_copy_(0, self._stream.upload(np.array(list(masks))), self._stream.upload(packed))

    def _take_row(self, request: Request) -> _Row:
        """Write all that does not change while the request runs."""
        index = len(self._rows)
        if index == len(self.token_counts):
            index = self._rows.popitem(last=False)[1].index
        how, upload = request.sampling, self._stream.upload
        row = self._rows[request] = _Row(index, request.prompt_len - how.num_resumed_tokens)

        token_counts = np.zeros(self._vocab_size, np.int8)
        if how.repetition_penalty != 1:
            token_counts[request.tokens[: row.counted]] = IN_PROMPT
        token_counts[list(how.stop_token_ids)] += IS_STOP
        self.token_counts[index].copy_(upload(token_counts))

        self.biases[index].zero_()
        if how.logit_bias:
            tokens, amounts = zip(*how.logit_bias, strict=True)
            self.biases[index].index_copy_(0, upload(np.array(tokens)), upload(np.array(amounts, np.float32)))
        return row
