"""Compiles, without a GPU, every kernel that Baton's own calls would launch on one. Prints what each needs, as JSON.

python -m tests.support.cross_compile CAPABILITY SHARED_KB DTYPE HEAD_DIM...
"""

import json
import os
import re
import subprocess
import sys
import tempfile

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from transformers import LlamaConfig
from triton.backends.compiler import GPUTarget

from model_engine.device.batch import DeviceBatch
from model_engine.device.cache import DeviceCache
from model_engine.device.runner import DeviceRunner
from model_engine.dummy import DummyWeights
from model_engine.kernels.gpu import experts, int8
from model_engine.kernels.gpu.attention import Gpu
from model_engine.kernels.gpu.backend import TritonKernels
from model_engine.kv_cache import BlockShape
from serving_core.block_pool import BlockPool
from serving_core.scheduler import Scheduler
from serving_core.step import Chunk, Limits
from tests.support.offline import generate_with

CPU = torch.device("cpu")


class AbsentGpu:
    """Triton's driver, as far as compiling goes. Launches only compile."""

    def __init__(self, capability):
        self._capability, self.compiled, run = capability, {}, triton.JITFunction.run

        def compile_only(function, *arguments, grid, warmup, **options):
            assert all(grid) and grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), grid
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
            self.compiled[kernel.hash] = kernel, options

        triton.JITFunction.run = compile_only
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def serve(kernels, driver):
    """Llama-3-8B's heads and vocabulary. Returns how many kernels were compiled only after the warm-up."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 128256}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    limits, cache = Limits(16, 96, 40, 96, 99, 1), DeviceCache(BlockShape(2, 8, 128, 16, kernels.dtype), 1, CPU)
    runner = DeviceRunner(config, DummyWeights(kernels.dtype, CPU), kernels, cache, limits, 512)
    runner.warm_up()
    warm = len(driver.compiled)
    runner.resize_pool(256)
    generate_with(runner, Scheduler(BlockPool(256), limits), [[n] * n for n in range(1, 36)], 9)
    runner.pieces.prepare()
    return len(driver.compiled) - warm


def attend(kernels, head_dim, window, kv_dtype=None):
    cache, batch = (
        DeviceCache(BlockShape(1, 8, head_dim, 16, kv_dtype or kernels.dtype), 1, CPU),
        DeviceBatch(8, 2, 32, CPU),
    )
    batch.fill([Chunk(None, 0, [0] * length, [0], None) for length in (1, 7)])
    qkv, out = (torch.zeros(8, heads * head_dim, dtype=kernels.dtype) for heads in (48, 32))
    kernels.attend(qkv, batch, cache, 0, out, window)
    if kv_dtype:
        kernels.rope_and_store(qkv, torch.zeros(8, head_dim), batch, cache, 0)


def needs(kernel, options):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "name": kernel.name,
        "variant": {name: options[name] for name in ("HEAD_DIM", "DECODE", "WINDOW") if name in options},
        "shared_bytes": kernel.metadata.shared,
        "registers": registers,
        "spilled_bytes": stack_bytes,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


def main(capability, shared_kb, dtype, *head_dims):
    driver = AbsentGpu(int(capability))
    kernels = TritonKernels(CPU, getattr(torch, dtype), Gpu(int(capability), 132, int(shared_kb) << 10))
    late = serve(kernels, driver)
    wide = torch.zeros(1, 8192, dtype=kernels.dtype)
    kernels.add_and_norm(wide[:, :1], kernels.pack(wide.T), wide, wide[0].float(), 1e-5, wide)
    kernels.norm_heads(wide, torch.ones(8, 256), 1e-6)
    stack = kernels.pack_stack([wide.view(64, 128).repeat(4, 4)] * 2, 2, gated=True, gelu=True)
    for rows in (1, 99):
        order = experts.sort_picks(torch.zeros(rows, 1, dtype=torch.long), 2)
        experts.product(wide[:, :512].repeat(rows, 1), stack.weight, *order)
        int8.product(wide[:, :512].repeat(rows, 1), stack.weight[0].char(), torch.ones(256), None)
    experts.product(wide[:, :512].repeat(rows, 1), stack.weight.char(), *order, torch.ones(2, 256))
    attend(kernels, 128, None, torch.int8)
    for head_dim in map(int, head_dims):
        attend(kernels, head_dim, window=4096 if head_dim == 256 else None)
    print(json.dumps({"late": late, "kernels": [needs(*entry) for entry in driver.compiled.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
