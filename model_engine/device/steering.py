"""Applies adjustments to a batch of logits on the device, as model_engine/sampler.py does to one row on the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_engine.device.stream import Stream
from serving_core.steering import Adjustment


def steer(logits: Tensor, adjustments: Sequence[Adjustment | None], stream: Stream) -> Tensor:
    """A float32 copy."""
    steered, vocab = logits.to(torch.float32, copy=True), logits.shape[1]
    flat, rows = steered.view(-1), {row: how for row, how in enumerate(adjustments) if how}
    if len(places := np.concatenate([row * vocab + how.repeated for row, how in rows.items()])):
        factors = [np.full(len(how.repeated), how.repetition_penalty, np.float32) for how in rows.values()]
        index, factor = stream.upload(places), stream.upload(np.concatenate(factors))
        values = flat.index_select(0, index)
        flat.index_copy_(0, index, torch.where(values > 0, values / factor, values * factor))
    if len(places := np.concatenate([row * vocab + how.shifted for row, how in rows.items()])):
        flat.index_add_(0, stream.upload(places), stream.upload(np.concatenate([how.shifts for how in rows.values()])))
    if masks := {row: how.allowed for row, how in rows.items() if how.allowed is not None}:
        packed = np.full((len(logits), -(-vocab // 8)), 0xFF, np.uint8)
        for row, mask in masks.items():
            packed[row] = mask[: packed.shape[1]]
        bits = stream.upload(packed)[:, :, None] & stream.upload(1 << np.arange(8, dtype=np.uint8))
        steered.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -torch.inf)
    return steered
