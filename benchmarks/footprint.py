"""What `baton up` costs beside its work: time to start, memory beyond weights and KV, and CPU when idle.

python benchmarks/footprint.py [flags for baton up]

Run it twice: the first start on a machine also downloads the model and compiles the kernels. Linux only.
"""

import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from baton.settings import DEFAULT_MODEL
from model_engine.loading.download import locate, weight_files

BLOCKS, BLOCK_BYTES = 300, 30 * 2 * 3 * 64 * 16 * 2  # the default model's; the load below fills the pool
IDLE_S = 20


def ask(url: str, length: int) -> None:
    prompt = random.Random(length).choices(range(1000, 30000), k=length)
    body = {"prompt": prompt, "max_tokens": 32, "ignore_eos": True, "top_p": 0.9, "logprobs": 5}
    urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()).read()


def cpu_s(processes: list[psutil.Process]) -> float:
    """From the scheduler's own nanoseconds: the usual figures count whole ticks, and miss short wake-ups."""
    threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").iterdir())
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def peak_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def main() -> None:
    weights_bytes = sum(path.stat().st_size for path in weight_files(locate(DEFAULT_MODEL)))
    command = [
        sys.executable,
        "-m",
        "baton",
        "up",
        "--port=0",
        "--split=always",
        f"--kv-blocks={BLOCKS}",
        *sys.argv[1:],
    ]
    started_at = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[-1] for line in server.stdout or [] if line.startswith("Ready"))
            print(f"start: {time.monotonic() - started_at:.1f} s")

            with ThreadPoolExecutor(32) as pool:
                list(pool.map(lambda length: ask(url, length), [2000, *range(100, 140)]))
            for worker in json.load(urllib.request.urlopen(f"{url}/cluster"))["workers"]:
                extra = peak_bytes(worker["pid"]) - weights_bytes - BLOCKS * BLOCK_BYTES
                print(f"{worker['role']} worker, peak beyond weights and pool: {extra / 1e6:.0f} MB")

            processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
            time.sleep(2)
            before = cpu_s(processes)
            time.sleep(IDLE_S)
            print(f"idle, {len(processes)} processes: {(cpu_s(processes) - before) / IDLE_S:.2%} of a core")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
