"""flash-attn needs a GPU. Without one, stand-ins check our calls against its signatures, layouts and limits."""

import importlib.util
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch

from model_engine.kernels.gpu.backend import TritonKernels
from model_engine.kernels.gpu.choose import describe, flash_fault, triton_kernels
from model_engine.kernels.gpu.flash import FlashAttention, find_flash
from model_engine.kv_cache import BlockShape
from tests.support.devices import DEVICE, assert_near
from tests.support.ragged import Ragged


def paged(q, k, v, cu_seqlens_q, max_seqlen_q, lengths, table, causal, window_size):
    """q is [token, head, dim]; k and v are [block, slot, head, dim]. The mask is aligned to the last key."""
    assert q.dtype == k.dtype == v.dtype != torch.float32 and causal
    assert cu_seqlens_q.dtype == lengths.dtype == table.dtype == torch.int32
    assert all(tensor.stride(-1) == 1 for tensor in (q, k, v, table, cu_seqlens_q, lengths))
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q) and max_seqlen_q == cu_seqlens_q.diff().max()
    out = torch.empty_like(q)
    for (start, end), length, blocks in zip(itertools.pairwise(cu_seqlens_q), lengths, table, strict=True):
        keys, values = (part[blocks].flatten(0, 1)[:length].transpose(0, 1).float() for part in (k, v))
        behind = (torch.arange(length - (end - start), length)[:, None] - torch.arange(length)).to(q.device)
        visible = (behind >= 0) & (behind <= (length if window_size[0] < 0 else window_size[0]))
        queries = q[start:end].transpose(0, 1).float()
        attended = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        out[start:end] = attended.transpose(0, 1)
    return out


def version_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, window_size, block_table):
    assert k.shape[1] % 256 == 0 and max_seqlen_k == cu_seqlens_k.diff().max()
    return paged(q, k, v, cu_seqlens_q, max_seqlen_q, cu_seqlens_k.diff(), block_table, causal, window_size)


def version_3(q, k_cache, v_cache, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, causal, window_size):
    return paged(q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, cache_seqlens, page_table, causal, window_size)


def shape_of(block_size, dtype=torch.float16, head_dim=64):
    return BlockShape(2, 2, head_dim, block_size, dtype)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(("flash", "size"), [(FlashAttention(2, version_2), 256), (FlashAttention(3, version_3), 16)])
def test_the_calls_give_the_right_attention(flash, size, window):
    step = Ragged(shape_of(size), 4, [(9, 1), (0, 70), (300, 45), (5, 1)])
    kernels = TritonKernels(DEVICE, torch.float16, describe(DEVICE), flash)
    assert_near(step.attend(kernels, window), step.expected(window), torch.float16)


@pytest.mark.parametrize(
    ("installed", "shape", "capability", "version", "reason"),
    [
        ([], shape_of(256), 90, None, "not installed"),
        ([2], shape_of(16), 90, None, "multiple of 256"),
        ([2], shape_of(512), 80, 2, "takes blocks of 512"),
        ([2, 3], shape_of(16), 90, 3, "takes blocks of 16"),
        ([2, 3], shape_of(256), 80, 2, "takes blocks of 256"),
        ([3], shape_of(16), 80, None, "Hopper"),
        ([2, 3], shape_of(256, torch.float32), 90, None, "no float32"),
        ([2, 3], shape_of(256, head_dim=10), 90, None, "size 10"),
    ],
)
def test_the_choice_and_its_reason(monkeypatch, installed, shape, capability, version, reason):
    module = SimpleNamespace(flash_attn_varlen_func=version_2, flash_attn_with_kvcache=version_3)
    for number, name in ((2, "flash_attn"), (3, "flash_attn_interface")):
        monkeypatch.setitem(sys.modules, name, module if number in installed else None)
    flash, why = find_flash(shape, capability)
    assert (flash and flash.version) == version and reason in why


def test_a_build_that_does_not_load_is_passed_over(monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text("import flash_attn_2_cuda_of_another_torch")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    flash, why = find_flash(shape_of(256), 80)
    assert flash is None and "flash-attn 2 does not load (No module named" in why


def test_a_build_is_tried_before_it_is_trusted():
    def unbuilt(*arguments, **options):
        raise RuntimeError("no kernel image is available\nfor this device")

    calls = (version_3, unbuilt, lambda q, *arguments, **options: q)
    assert [flash_fault(FlashAttention(3, call), DEVICE, shape_of(16), describe(DEVICE)) for call in calls] == [
        None,
        "failed when tried (no kernel image is available)",
        "gave a wrong result when tried",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(("module", "block_size"), [("flash_attn", 256), ("flash_attn_interface", 16)])
def test_the_real_library(module, block_size, window):
    if not importlib.util.find_spec(module):
        pytest.skip(f"the GPU library {module} is not installed")
    shape = shape_of(block_size, torch.bfloat16, 128)
    kernels, why = triton_kernels(DEVICE, shape)
    assert "flash-attn" in kernels.name, why
    step = Ragged(shape, 4, elsewhere=0.0)
    assert_near(step.attend(kernels, window), step.expected(window), torch.bfloat16)
