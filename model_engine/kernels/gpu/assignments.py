"""A step's rows, sorted by expert on the device. An *assignment* is one row with one of its top k experts."""

from typing import NamedTuple

import torch
from torch import Tensor


class Assignments(NamedTuple):
    """Which rows each expert multiplies. Assignment `row * top_k + rank` has that flat index."""

    expert_ids: Tensor  # [rows, top_k]
    order: Tensor  # the flat indices, sorted by expert
    bounds: Tensor  # [experts + 1]: where each expert's start and end in that order


def sort_by_expert(topk_ids: Tensor, experts: int) -> Assignments:
    sorted_ids, order = topk_ids.flatten().sort()
    bounds = torch.searchsorted(sorted_ids, torch.arange(experts + 1, device=topk_ids.device))
    return Assignments(topk_ids, order, bounds)
