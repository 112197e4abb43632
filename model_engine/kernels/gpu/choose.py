"""Makes the `triton` back end for the device at hand, and says why it is as it is."""

import functools

import torch
import triton

from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.kernels.gpu.attention import Gpu, TritonAttention
from model_engine.kernels.gpu.backend import TritonKernels
from model_engine.kernels.gpu.flash import FlashAttention, find_flash
from model_engine.kernels.gpu.launch import INTERPRETED
from model_engine.kv_cache import BlockShape
from serving_core.block_keys import KeyChain, blocks_for
from serving_core.errors import SetupError
from serving_core.request import Request, Sampling
from serving_core.step import Chunk

INTERPRETER = Gpu(capability=80, processors=4, shared_bytes=163 << 10)  # few processors, as each program is slow


def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise SetupError(f"Baton's Triton kernels need sm_80 or later, not sm_{major}{minor}. Use --kernels reference.")
    try:
        found = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
    except Exception as error:  # its first use builds Triton's bridge to the driver
        raise SetupError(f"Triton did not start: {error}. It needs a C compiler and Python's headers.") from None
    return Gpu(10 * major + minor, found["multiprocessor_count"], found["max_shared_mem"])


def triton_kernels(
    device: torch.device, shape: BlockShape, dtype: torch.dtype | None = None, *, int8: bool = False
) -> tuple[TritonKernels, str]:
    make = functools.partial(TritonKernels, device, dtype or shape.dtype, int8=int8)
    if shape.head_dim > 256:
        raise SetupError(f"--kernels triton has heads up to size 256, not {shape.head_dim}. Use --kernels reference.")
    if device.type != "cuda":
        if not INTERPRETED:
            raise SetupError("--kernels triton needs a GPU. To check it on a CPU, slowly, set TRITON_INTERPRET=1.")
        if shape.dtype == torch.bfloat16:
            raise SetupError("Triton's interpreter cannot multiply bfloat16. Use --kv-dtype float16 or float32.")
        return make(INTERPRETER), "in Triton's interpreter, as TRITON_INTERPRET is set"
    if INTERPRETED:
        raise SetupError("TRITON_INTERPRET is set, and the interpreter is for the CPU. Unset it, or use --device cpu.")
    gpu = describe(device)
    flash, reason = find_flash(shape, gpu.capability)
    if flash and (fault := flash_fault(flash, device, shape, gpu)):
        return make(gpu), f"flash-attn {flash.version} {fault}"
    return make(gpu, flash), reason


def flash_fault(flash: FlashAttention, device: torch.device, shape: BlockShape, gpu: Gpu) -> str | None:
    """Try it against Triton. A build may lack this GPU, this head size or paging, and shows that only when called."""
    cached, tokens = shape.block_size + 3, 5
    blocks, width = blocks_for(cached + tokens, shape.block_size), shape.kv_heads * shape.head_dim
    cache = DeviceCache(BlockShape(1, shape.kv_heads, shape.head_dim, shape.block_size, shape.dtype), blocks, device)
    cache.data.normal_()
    filled, batch = (DeviceBatch(tokens, 1, blocks, place) for place in (torch.device("cpu"), device))
    request = Request("", [], Sampling(1), KeyChain(b"", "", shape.block_size))
    filled.fill([Chunk(request, cached, [0] * tokens, list(reversed(range(blocks))), None)])
    batch.upload(filled)
    qkv = torch.randn(tokens, 4 * width, dtype=shape.dtype, device=device)
    ours, theirs = (torch.zeros(tokens, 2 * width, dtype=shape.dtype, device=device) for _ in range(2))
    TritonAttention(gpu).prompts(qkv, batch, cache, 0, ours, None)
    try:
        flash.prompts(qkv, batch, cache, 0, theirs, None)
        return None if torch.allclose(theirs, ours, atol=0.03, rtol=0.03) else "gave a wrong result when tried"
    except Exception as error:
        return f"failed when tried ({str(error).partition(chr(10))[0]})"
