"""Times the GPU kernels afresh, and writes the file of times that comes with Baton for this card.

python -m baton.tune_kernels [MODEL ...]

Only a model's config is read. Without one, it takes Llama-3-8B's shape.
"""

import contextlib
import dataclasses
import gc
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from baton.hardware.gpus import count_here
from baton.settings import EngineSettings
from baton.worker.build_engine import resolve_config
from baton.worker.load_model import load
from model_engine.kernels.gpu.card import describe
from model_engine.kernels.gpu.tuner import timing_files
from model_engine.loading.download import locate
from serving_core.errors import SetupError

_LLAMA_3_8B_LAYER = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
_SETTINGS = EngineSettings(device="cuda", load_format="dummy", kv_blocks=1, cuda_graphs="off")


def tune(folders: Sequence[Path], shipped: Path, cached: Path) -> None:
    """Loading a model times whatever has no time on record. If one fails, the shipped file is as it was."""
    with contextlib.ExitStack() as undo:
        if shipped.exists():
            undo.callback(shipped.write_bytes, shipped.read_bytes())
        shipped.unlink(missing_ok=True)
        cached.unlink(missing_ok=True)
        for folder in folders:
            for deterministic in (False, True):
                print(f"Timing {folder}{' with --deterministic' * deterministic}", flush=True)
                own = dataclasses.replace(_SETTINGS, deterministic=deterministic)
                load(resolve_config(folder, "unified", own, threads=1), threads=1, spare_bytes=0)
                gc.collect()  # the model, before the next is loaded
                torch.cuda.empty_cache()
        shipped.parent.mkdir(exist_ok=True)
        shutil.copyfile(cached, shipped)
        undo.pop_all()


def report(path: Path) -> str:
    lines = []
    for task, times in json.loads(path.read_bytes()).items():
        quickest, *others = sorted(times, key=times.get)
        runner_up = f"; then {others[0]}, {times[others[0]]:.1f} us" if others else ""
        lines.append(f"{task}: {quickest}, {times[quickest]:.1f} us{runner_up}")
    return "\n".join([*lines, f"Wrote {path}"])


def main(models: Sequence[str]) -> None:
    count, lack = count_here()
    if not count:
        raise SetupError(f"Timing the kernels needs a GPU, but {lack}.")
    shipped, cached = timing_files(describe(torch.device("cuda", 0)))
    with tempfile.TemporaryDirectory() as default:
        (Path(default) / "config.json").write_text(json.dumps(_LLAMA_3_8B_LAYER))
        tune([locate(model, config_alone=True) for model in models or [default]], shipped, cached)
    print(report(shipped))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except SetupError as error:
        sys.exit(f"error: {error}")
