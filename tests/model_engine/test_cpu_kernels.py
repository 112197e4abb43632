"""Each CPU kernel against its oracle, on shapes that are ragged in every direction."""

import pytest
import torch

from model_engine.batch import Batch
from model_engine.kernels.cpu.backend import CpuKernels
from model_engine.kernels.reference import ReferenceKernels
from model_engine.kv_cache import BlockShape, KVCache
from serving_core.step import Chunk

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
REFERENCE = ReferenceKernels()


@pytest.fixture(scope="module")
def cpu():
    return CpuKernels(threads=3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def linear(kernels, x, weight, bias=None, gated=False, residual=None):
    """The rows on either side of the result show a write out of bounds."""
    out = torch.full((len(x) + 2, len(weight) >> gated), 7.0)
    if residual is not None:
        out[1:-1] = residual
    kernels.linear(x, kernels.pack(weight, bias, gated=gated), out[1:-1], add=residual is not None)
    assert (out[[0, -1]] == 7).all()
    return out[1:-1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("depth", "width"), [(1, 2), (37, 70), (576, 192)])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(cpu, dtype, depth, width, gated):
    weight, bias = (torch.randn(width, depth) / depth**0.5).to(dtype), torch.randn(width).to(dtype)
    for rows in (1, 2, 3, 4, 5, 6, 7, 49, 101):
        x = torch.randn(rows, depth)
        for extra in ({}, {"bias": bias, "residual": torch.randn(rows, width >> gated)}):
            ours, theirs = (linear(kernels, x, weight, gated=gated, **extra) for kernels in (cpu, REFERENCE))
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


def test_the_activation_holds_over_the_whole_range(cpu):
    x = torch.linspace(-120, 120, 2001)[:, None]
    weight, bias = torch.tensor([[1.0], [0.0]]), torch.tensor([0.0, 1.0])
    ours, theirs = (linear(kernels, x, weight, bias, gated=True) for kernels in (cpu, REFERENCE))
    torch.testing.assert_close(ours, theirs, atol=1e-20, rtol=1e-6)


def test_a_row_has_the_same_bits_alone_and_in_any_batch(cpu):
    x, weight = torch.randn(60, 200), torch.randn(96, 200).bfloat16()
    alone = torch.cat([linear(CpuKernels(threads=1), row[None], weight, gated=True) for row in x])
    for rows in (2, 3, 5, 13, 60):
        assert torch.equal(linear(cpu, x[:rows], weight, gated=True), alone[:rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed(cpu, dtype):
    table, ids, out = torch.randn(70, 21).to(dtype), torch.randperm(70).int(), torch.empty(70, 21)
    cpu.embed(ids, cpu.pack(table), out)
    assert torch.equal(out, table[ids].float())


@pytest.mark.parametrize("width", [5, 16, 100])
@pytest.mark.parametrize("picks", [None, torch.tensor([18, 0, 7], dtype=torch.int32)])
def test_rms_norm(cpu, width, picks):
    x, weight = torch.randn(19, width) * torch.logspace(-4, 3, 19)[:, None], torch.randn(width)
    ours, theirs = torch.empty(2, 19 if picks is None else 3, width)
    cpu.rms_norm(x, weight, 1e-5, ours, picks)
    REFERENCE.rms_norm(x, weight, 1e-5, theirs, picks)
    torch.testing.assert_close(ours, theirs)


class Paged:
    """Three requests over shuffled blocks of a cache that is full of NaN, which no result may show."""

    LENGTHS = (1, 37, 300)

    def __init__(self, dtype, block_size, head_dim, group, kv_heads=2):
        self.shape = BlockShape(2, kv_heads, head_dim, block_size, dtype)
        per_request = 300 // block_size + 1
        self.tables = torch.randperm(3 * per_request).view(3, -1).tolist()
        self.qkv = [torch.randn(length, (group + 2) * kv_heads * head_dim) for length in self.LENGTHS]
        angles = torch.rand(300, head_dim // 2) * 7
        self.rope, self.width = torch.cat([angles.cos(), angles.sin()], dim=1), group * kv_heads * head_dim

    def run(self, kernels, chunk_size):
        cache = KVCache(self.shape, 3 * len(self.tables[0]))
        cache.keys(1).fill_(torch.nan), cache.values(1).fill_(torch.nan)
        batch, results = Batch(sum(self.LENGTHS), 3, len(self.tables[0])), [[], [], []]
        for start in range(0, 300, chunk_size):
            parts = {i: qkv[start : start + chunk_size] for i, qkv in enumerate(self.qkv) if start < len(qkv)}
            batch.fill([Chunk(None, start, [0] * len(part), self.tables[i], None) for i, part in parts.items()])
            qkv, out = torch.cat(list(parts.values())), torch.empty(batch.tokens, self.width)
            kernels.rope_and_store(qkv, self.rope, batch, cache, 1)
            kernels.attend(qkv, batch, cache, 1, out)
            for i, rows in zip(parts, out.split([len(part) for part in parts.values()]), strict=True):
                results[i].append(rows)
        assert not cache.keys(0).any() and not cache.values(0).any()
        return torch.cat([rows for result in results for rows in result]), cache


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("block_size", "head_dim", "group"), [(16, 64, 3), (1, 8, 1), (7, 40, 2), (200, 128, 5)])
def test_rope_cache_write_and_attention(cpu, dtype, block_size, head_dim, group):
    paged = Paged(dtype, block_size, head_dim, group)
    (ours, our_cache), (theirs, their_cache) = paged.run(cpu, 110), paged.run(REFERENCE, 110)
    for part in (KVCache.keys, KVCache.values):
        torch.testing.assert_close(part(our_cache, 1), part(their_cache, 1), atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=2e-5)


def test_attention_has_the_same_bits_at_any_chunk_size_and_thread_count(cpu):
    paged = Paged(torch.float16, 16, 64, 3)
    decoded, _ = paged.run(CpuKernels(threads=1), 1)
    for chunk_size in (2, 7, 16, 300):
        assert torch.equal(paged.run(cpu, chunk_size)[0], decoded)


def test_a_float16_cache_saturates(cpu):
    paged = Paged(torch.float16, 16, 16, 1)
    paged.qkv = [qkv * 1e5 for qkv in paged.qkv]
    assert paged.run(cpu, 300)[0].isfinite().all()


def test_a_captured_pass_replays_on_fresh_input_and_fewer_rows(cpu):
    x, out, weight = torch.zeros(9, 20), torch.zeros(9, 8), torch.randn(8, 20)
    matrix = cpu.pack(weight)
    replay = cpu.capture(lambda rows: cpu.linear(x[:rows], matrix, out[:rows]), 9)
    x.normal_()
    replay(4)
    assert torch.equal(out[:4], linear(cpu, x[:4], weight)) and not out[4:].any()
