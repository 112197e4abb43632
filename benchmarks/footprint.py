"""What `baton up` costs beside its work: time to start, memory beyond weights and KV, and CPU when idle.

python benchmarks/footprint.py [flags for baton up]

Run it twice: the first start on a machine also downloads the model and compiles the kernels. Linux only.
"""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from baton.settings import DEFAULT_MODEL
from harness.cluster import list_workers, memory_bytes, serving
from model_engine.loading.download import locate, weight_files

KV_BLOCKS = 300
PROMPT_LENGTHS = [2000, *range(100, 140)]  # together they touch every one of those blocks
IDLE_S = 20


def fill_pools(client: httpx.Client) -> None:
    def send(length: int) -> None:
        prompt = random.Random(length).choices(range(1000, 30000), k=length)
        body = {"prompt": prompt, "max_tokens": 32, "ignore_eos": True, "top_p": 0.9, "logprobs": 5}
        client.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(send, PROMPT_LENGTHS))


def print_peak_memory(client: httpx.Client, weights_bytes: int) -> None:
    for worker in list_workers(client):
        pool_bytes = KV_BLOCKS * worker["block_bytes"]
        extra_bytes = memory_bytes(worker["pid"], "VmHWM") - weights_bytes - pool_bytes
        print(f"{worker['role']} worker, peak beyond weights and pool: {extra_bytes / 1e6:.0f} MB")


def print_idle_cpu(proxy: psutil.Process) -> None:
    processes = [proxy, *proxy.children()]
    time.sleep(2)  # until the last request's work has ended
    before_s = cpu_s(processes)
    time.sleep(IDLE_S)
    share = (cpu_s(processes) - before_s) / IDLE_S
    print(f"idle, {len(processes)} processes: {share:.2%} of a core")


def cpu_s(processes: list[psutil.Process]) -> float:
    """From the scheduler's own nanoseconds: the usual figures count whole ticks, and miss short wake-ups."""
    total_ns = 0
    for process in processes:
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            total_ns += int((thread / "schedstat").read_text().split()[0])
    return total_ns / 1e9


def main() -> None:
    weights_bytes = sum(path.stat().st_size for path in weight_files(locate(DEFAULT_MODEL)))
    flags = ["--split=always", f"--kv-blocks={KV_BLOCKS}", *sys.argv[1:]]
    launched_at_s = time.monotonic()
    with serving(DEFAULT_MODEL, *flags) as (client, proxy):
        print(f"start: {time.monotonic() - launched_at_s:.1f} s")
        fill_pools(client)
        print_peak_memory(client, weights_bytes)
        print_idle_cpu(proxy)


if __name__ == "__main__":
    main()
