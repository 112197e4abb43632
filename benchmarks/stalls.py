"""The longest wait of a running stream and of /live, while the server takes its heaviest requests.

python benchmarks/stalls.py

The model is the default one's tokenizer on one tiny layer, so that a stream's own gaps are short beside any stall.
"""

import itertools
import json
import random
import threading
import time
from typing import Any

import httpx

from harness.cluster import CONTEXT, real_tokenizer_model, serving
from proxy import limits


def heavy_requests() -> dict[str, tuple[str, dict[str, Any]]]:
    rng, room = random.Random(0), limits.BODY_BYTES - 1000
    words = ["".join(rng.choices("etaoinshr", k=rng.randint(2, 9))) for _ in range(9999)]
    text = " ".join(rng.choices(words, k=room // 5))[:room]
    schema = {"type": "object", "properties": {f"field{n}": {"type": "string"} for n in range(5000)}}
    one = {"prompt": "x", "max_tokens": 1}
    return {
        "8 MiB of text": ("/v1/completions", {"prompt": text}),
        "8 MiB of token ids": ("/v1/completions", {"prompt": rng.choices(range(10000, 40000), k=room // 7)}),
        "8 MiB of wrong items": ("/detokenize", {"tokens": [""] * (room // 4)}),
        "16,384 messages": ("/tokenize", {"messages": [{"role": "user", "content": text[:450]}] * limits.MESSAGES}),
        "a schema of 5,000 fields": ("/v1/completions", one | {"structured_outputs": {"json": schema}}),
        "a regex too slow to compile": ("/v1/completions", one | {"structured_outputs": {"regex": "a?" * 100_000}}),
    }


def longest_gap_ms(times_s: list[float], start_s: float, end_s: float) -> float:
    edges = [start_s, *(at for at in times_s if start_s < at < end_s), end_s]
    return 1e3 * max(after - before for before, after in itertools.pairwise(edges))


def measure(client: httpx.Client, path: str | None, body: bytes) -> str:
    tokens_s, probes_s, done = list[float](), list[float](), threading.Event()

    def stream() -> None:
        ask = {"prompt": "x", "max_tokens": CONTEXT - 1, "temperature": 0, "ignore_eos": True, "stream": True}
        with client.stream("POST", "/v1/completions", json=ask) as response:
            for _ in itertools.takewhile(lambda _: not done.is_set(), response.iter_raw()):
                tokens_s.append(time.monotonic())

    def probe() -> None:
        while not done.wait(0.005):
            client.get("/live")
            probes_s.append(time.monotonic())

    threads = [threading.Thread(target=target) for target in (stream, probe)]
    for thread in threads:
        thread.start()
    time.sleep(0.5)
    start_s = time.monotonic()
    status = client.post(path, content=body).status_code if path else time.sleep(3)
    end_s = time.monotonic()
    done.set()
    for thread in threads:
        thread.join()
    stream_ms, probe_ms = (longest_gap_ms(times_s, start_s, end_s) for times_s in (tokens_s, probes_s))
    return f"status {status} after {end_s - start_s:.1f} s; longest gap {stream_ms:.0f} ms, /live {probe_ms:.0f} ms"


def main() -> None:
    with real_tokenizer_model() as folder, serving(folder, "--load-format=dummy", "--split=always") as (client, _):
        print("nothing else:", measure(client, None, b""))
        for name, (path, body) in heavy_requests().items():
            print(f"{name}:", measure(client, path, json.dumps(body).encode()))


if __name__ == "__main__":
    main()
