"""Sums across three ranks, as threads on Gloo."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from model_engine import distributed as groups
from serving_core.sharding import ParallelConfig, Shard

RANKS = 3


def sums_of_leading_rows(terms, row_counts, *, ordered):
    store = torch.distributed.HashStore()

    def run(rank):
        group = groups.Group(Shard(ParallelConfig(RANKS, 1), rank), store, "127.0.0.1")
        group = group.in_rank_order() if ordered else group
        sums = [terms[rank, :rows].clone() for rows in row_counts]
        for rows_of_rank in sums:
            group.all_reduce(rows_of_rank)
        return sums

    with ThreadPoolExecutor(RANKS) as pool:
        return list(pool.map(run, range(RANKS)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rows_sum_is_the_same_in_any_batch(dtype, monkeypatch):
    monkeypatch.setattr(
        groups, "_MOST_GATHERED_BYTES", 4096
    )  # 30 rows go in parts, and 31 do not divide among the ranks
    terms = torch.randn(RANKS, 31, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    expected = (terms[0].float() + terms[1] + terms[2]).to(dtype)
    for sums in sums_of_leading_rows(terms, (1, 30, 31), ordered=True):
        assert all(torch.equal(rows, expected[: len(rows)]) for rows in sums)
    alone, in_a_batch = sums_of_leading_rows(terms, (1, 30), ordered=False)[0]
    assert not torch.equal(alone, in_a_batch[:1])
