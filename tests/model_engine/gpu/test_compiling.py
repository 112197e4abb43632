import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_KB = {80: 163, 90: 227, 86: 99}  # the most that one program may use
ON_TENSOR_CORES = {"_attend_prompts", "_attend_decodes", "_matmul", "_expert_matmul"}
KERNELS = {"_add_rms_norm", "_rope_and_store", "_gate_and_multiply", "_norm_heads", "_sample", "_copy_blocks"}
KERNELS |= {"_select_experts", "_combine_experts", "_copy_positions", "_merge_results", *ON_TENSOR_CORES}


def test_every_kernel_compiles_in_bfloat16_and_fits_the_gpu(tmp_path):
    compilers = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.support.cross_compile", str(capability), str(kb)],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path / str(capability)), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
        )
        for capability, kb in SHARED_KB.items()
    }
    reports = {capability: compiler.communicate()[0] for capability, compiler in compilers.items()}
    for capability, report in reports.items():
        report = json.loads(report)
        assert report["late"] == 0, "a kernel would be compiled while serving, not at start-up"
        assert {kernel["name"] for kernel in report["kernels"]} == KERNELS
        for kernel in report["kernels"]:
            assert kernel["shared_bytes"] <= SHARED_KB[capability] << 10, kernel
            assert not kernel["spills_in_loop"], kernel
            assert kernel["name"] not in ON_TENSOR_CORES or (kernel["tensor_cores"] and kernel["prefetches"]), kernel
        for int8 in (False, True):
            orders = {
                order_of_summing(kernel)
                for kernel in report["kernels"]
                if kernel["deterministic"] and kernel["name"] in ON_TENSOR_CORES and kernel["int8"] == int8
            }
            assert len(orders) == 1, "deterministic tiles would not agree, and all but the slowest would be passed over"


def order_of_summing(kernel):
    return "in a row" if kernel["wgmma"] or kernel["term_widths"] == [2] else "interleaved"
