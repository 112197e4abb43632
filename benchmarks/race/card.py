"""As a program, `card.py cuda|cpu` prints the device's name and limits as JSON. It uses torch alone."""

import json
import sys
import time
from collections.abc import Callable

import torch


def seconds_each(work: Callable[[], object], device: str) -> float:
    """The best of three rounds, in each of which ten calls are queued and only then waited for."""
    rounds_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        for _ in range(10):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        rounds_s.append(time.perf_counter() - start_s)
    return min(rounds_s) / 10


def limits(device: str) -> dict[str, str | float]:
    on_gpu = device == "cuda"
    copy_bytes = 2 << 30 if on_gpu else 64 << 20
    side = 8192 if on_gpu else 256
    source, target = torch.randint(256, (2, copy_bytes), dtype=torch.uint8, device=device)
    left, right = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    return {
        "name": torch.cuda.get_device_name() if on_gpu else "CPU (a rehearsal: the figures mean nothing)",
        "bytes_s": 2 * copy_bytes / seconds_each(lambda: target.copy_(source), device),
        "flops_s": 2 * side**3 / seconds_each(lambda: left @ right.T, device),
    }


if __name__ == "__main__":
    if sys.argv[1] == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To try the race on a CPU, add --rehearse.")
    print(json.dumps(limits(sys.argv[1])))
