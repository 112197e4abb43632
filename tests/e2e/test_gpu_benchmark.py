import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def test_a_rehearsal_runs_every_part(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu.py", "--rehearse", "--json", tmp_path / "figures.json"]
    table = subprocess.check_output(command, text=True)
    for row in ("Copy bandwidth", "Decode step, batch 3", "device idle", "Prefill of 200", "Hand-off of 200, tcp"):
        assert row in table
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert all(set(figures[part]["decode_s"]) == {"1", "3"} for part in ("device", "baton", "transformers"))


def test_the_limits_are_those_of_llama_3_8b(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from gpu_parts.workload import FULL

    embedding, norms = FULL.vocab * FULL.hidden, (2 * FULL.layers + 1) * FULL.hidden
    assert FULL.decode_bytes(0) // 2 + embedding + norms == 8_030_261_248
    assert FULL.decode_bytes(32) - FULL.decode_bytes(0) == 4 << 30
    assert FULL.prefill_flops() == pytest.approx(61.6e12, rel=0.01)
