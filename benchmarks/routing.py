"""How well the router uses several caches as one, and how long it takes to decide.

python benchmarks/routing.py

It exits with 1 if a target is missed.
"""

import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from harness.cluster import serving, tiny_model
from proxy.routing.cost_model import WorkerCosts
from proxy.routing.decision import RouteRequest
from proxy.routing.router import Router
from serving_core.directory.mirror import Mirror
from serving_core.kv.block_hash import BlockHasher
from serving_core.kv.block_pool import BlockPool, BlockTable
from serving_core.rpc import baton_pb2 as pb

BLOCK, WORKERS, BLOCKS, USERS = 16, 4, 1500, 8


def shared_prefix_prompts(rng: random.Random) -> list[list[int]]:
    """200 prefixes of 512 to 1,536 tokens, about twice what the caches hold, with Zipf's popularity."""
    prefixes = [rng.choices(range(512), k=rng.randrange(512, 1536)) for _ in range(200)]
    picks = rng.choices(prefixes, weights=[1 / rank for rank in range(1, len(prefixes) + 1)], k=3000)
    return [prefix + rng.choices(range(512), k=64) for prefix in picks]


def replayed_hit_rate(prompts: Sequence[list[int]], caches: int) -> float:
    """Through the real block pool, one request at a time, dealt out in turn over equal shares of the blocks."""
    pools, hits = [BlockPool(WORKERS * BLOCKS // caches) for _ in range(caches)], 0
    for turn, prompt in enumerate(prompts):
        pool, block_table, keys = (
            pools[turn % caches],
            BlockTable(),
            BlockHasher(b"", "", BLOCK).full_block_hashes(prompt, len(prompt)),
        )
        found = pool.acquire(block_table, keys, len(keys) + 1) or 0
        for index in range(found, len(keys)):
            pool.publish(block_table, index, keys[index])
        pool.release(block_table)
        hits += found * BLOCK
    return hits / sum(map(len, prompts))


def hit_rates(max_tokens: int) -> bool:
    prompts = shared_prefix_prompts(random.Random(0))
    flags = [f"--prefill={WORKERS}", "--decode=1", "--split=always", f"--kv-blocks={BLOCKS}", "--load-format=dummy"]
    with tiny_model() as model, serving(model, *flags) as (client, _), ThreadPoolExecutor(USERS) as users:
        ask = {"max_tokens": max_tokens, "ignore_eos": True}
        replies = list(
            users.map(lambda prompt: client.post("/v1/completions", json=ask | {"prompt": prompt}).json(), prompts)
        )
        computed = [w["computed_tokens"] for w in client.get("/cluster").json()["workers"] if w["role"] == "prefill"]
    ours = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies) / sum(map(len, prompts))
    one, served = replayed_hit_rate(prompts, 1), Counter(reply["baton"]["prefill_worker"] for reply in replies)
    print(f"With {max_tokens=}. Hit rate of one cache of the total size: {one:.1%}")
    for name, rate in (("Baton", ours), ("Round-robin", replayed_hit_rate(prompts, WORKERS))):
        print(f"{name}: {rate:.1%}, which is {rate / one:.1%} of that")
    print(
        f"The busiest worker, against the mean: {max(computed) / statistics.mean(computed):.2f} in computed tokens,",
        end=" ",
    )
    print(f"{max(served.values()) * WORKERS / len(prompts):.2f} in requests")
    return ours >= 0.95 * one and max(computed) <= 1.5 * statistics.mean(computed)


def decision_time() -> bool:
    rng, mirror, router = random.Random(0), Mirror(), Router(always_split=False)
    keys = [os.urandom(32) for _ in range(8000 // BLOCK)]
    for index in range(256):  # each holds a part of the prompt, some nearly all: the longest walk there is
        info, own = pb.WorkerInfo(id=str(index)), keys[: rng.randrange(len(keys))]
        stored = own + [os.urandom(32) for _ in range(10**6 // 256 + 1)]
        mirror.apply(pb.Report(worker=info, sequence=1, stored=stored), 0)
        router.observe(WorkerCosts(info.id, "prefill" if index % 2 else "decode"))
    medians_ms = []
    for name, shared in (
        ("every worker holds a part of it", len(keys)),
        ("it shares 512 tokens with each", 32),
        ("it is new", 0),
    ):
        times_s = []
        for turn in range(1000):
            ask = RouteRequest(8000, 500, keys[:shared] + [os.urandom(32) for _ in keys[shared:]])
            start = time.perf_counter()
            booking = router.route(ask, mirror.prefix_lengths(ask.block_hashes), turn)
            times_s.append(time.perf_counter() - start)
            assert booking
            router.finished(booking, turn)
        median_ms, p99_ms = 1e3 * statistics.median(times_s), 1e3 * statistics.quantiles(times_s, n=100)[-1]
        print(f"A decision for 8,000 tokens, where {name}: median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms")
        medians_ms.append(median_ms)
    return max(medians_ms) < 1


if __name__ == "__main__":
    # With one token each the decode worker caches nothing, and only the prefill workers' caches count.
    sys.exit(not all([decision_time(), hit_rates(max_tokens=1), hit_rates(max_tokens=4)]))
