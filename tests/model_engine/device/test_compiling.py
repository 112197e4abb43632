import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_KB = {80: 163, 90: 227, 86: 99}  # the most that one program may use
KERNELS = {"_add_rms_norm", "_rope_and_store", "_gate_and_multiply", "_attend", "_merge", "_sample", "_copy_blocks"}
KERNELS |= {"_norm_heads", "_product", "_int8_product"}


def test_every_kernel_compiles_in_bfloat16_and_fits_the_gpu(tmp_path):
    compilers = {
        capability: subprocess.Popen(
            [sys.executable, "-m", "tests.support.cross_compile", str(capability), str(kb), "bfloat16", "64", "256"],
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
            assert kernel["shared_bytes"] <= SHARED_KB[capability] << 10 and not kernel["spilled_bytes"], kernel
            assert kernel["name"] not in ("_attend", "_product", "_int8_product") or (
                kernel["tensor_cores"] and kernel["prefetches"]
            ), kernel
