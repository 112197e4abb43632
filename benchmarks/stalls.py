"""The longest wait of a running stream and of /live, while the server takes its heaviest requests.

python benchmarks/stalls.py

The model is the default one's tokenizer on one tiny layer, so that a stream's own gaps are short beside any stall.
"""

import itertools
import json
import random
import threading
import time
from dataclasses import dataclass
from typing import Any

import httpx

from harness.cluster import serving
from harness.models import LONG_CONTEXT, real_tokenizer_model
from proxy import limits

CALM_S = 3  # how long the gaps are watched with no heavy request


@dataclass(frozen=True)
class HeavyRequest:
    """A request that is as large, or as slow to prepare, as the proxy allows."""

    name: str
    path: str
    body: dict[str, Any]


def heavy_requests() -> list[HeavyRequest]:
    rng = random.Random(0)
    room_bytes = limits.BODY_BYTES - 1000
    words = ["".join(rng.choices("etaoinshr", k=rng.randint(2, 9))) for _ in range(9999)]
    text = " ".join(rng.choices(words, k=room_bytes // 5))[:room_bytes]
    token_ids = rng.choices(range(10000, 40000), k=room_bytes // len("12345, "))
    wrong_items = [""] * (room_bytes // len('"", '))
    messages = [{"role": "user", "content": text[:450]}] * limits.MESSAGES
    fields = {f"field{number}": {"type": "string"} for number in range(5000)}
    schema = {"type": "object", "properties": fields}

    def constrained(**grammar: Any) -> dict[str, Any]:
        return {"prompt": "x", "max_tokens": 1, "structured_outputs": grammar}

    return [
        HeavyRequest("8 MiB of text", "/v1/completions", {"prompt": text}),
        HeavyRequest("8 MiB of token ids", "/v1/completions", {"prompt": token_ids}),
        HeavyRequest("8 MiB of wrong items", "/detokenize", {"tokens": wrong_items}),
        HeavyRequest("16,384 messages", "/tokenize", {"messages": messages}),
        HeavyRequest("a schema of 5,000 fields", "/v1/completions", constrained(json=schema)),
        HeavyRequest("a regex too slow to compile", "/v1/completions", constrained(regex="a?" * 100_000)),
    ]


def read_stream(client: httpx.Client, arrivals_s: list[float], done: threading.Event) -> None:
    body = {"prompt": "x", "max_tokens": LONG_CONTEXT - 1, "temperature": 0, "ignore_eos": True, "stream": True}
    with client.stream("POST", "/v1/completions", json=body) as response:
        for _ in response.iter_raw():
            if done.is_set():
                return
            arrivals_s.append(time.monotonic())


def probe_live(client: httpx.Client, arrivals_s: list[float], done: threading.Event) -> None:
    while not done.wait(0.005):
        client.get("/live")
        arrivals_s.append(time.monotonic())


def longest_gap_ms(arrivals_s: list[float], start_s: float, end_s: float) -> float:
    inside_s = [at_s for at_s in arrivals_s if start_s < at_s < end_s]
    edges_s = [start_s, *inside_s, end_s]
    return 1e3 * max(later - earlier for earlier, later in itertools.pairwise(edges_s))


def measure(client: httpx.Client, heavy: HeavyRequest | None) -> str:
    """Describes the gaps while the server takes the heavy request, or nothing else."""
    content = json.dumps(heavy.body).encode() if heavy else b""  # now, as it holds this process's lock
    tokens_s: list[float] = []
    probes_s: list[float] = []
    done = threading.Event()
    threads = [
        threading.Thread(target=read_stream, args=(client, tokens_s, done)),
        threading.Thread(target=probe_live, args=(client, probes_s, done)),
    ]
    for thread in threads:
        thread.start()
    time.sleep(0.5)  # until the stream runs

    start_s = time.monotonic()
    status = None
    if heavy:
        status = client.post(heavy.path, content=content).status_code
    else:
        time.sleep(CALM_S)
    end_s = time.monotonic()

    done.set()
    for thread in threads:
        thread.join()
    return (
        f"status {status} after {end_s - start_s:.1f} s; "
        f"longest gap {longest_gap_ms(tokens_s, start_s, end_s):.0f} ms, "
        f"/live {longest_gap_ms(probes_s, start_s, end_s):.0f} ms"
    )


def main() -> None:
    flags = ["--load-format=dummy", "--split=always"]
    with real_tokenizer_model() as model, serving(model, *flags) as (client, _):
        print("nothing else:", measure(client, None))
        for heavy in heavy_requests():
            print(f"{heavy.name}:", measure(client, heavy))


if __name__ == "__main__":
    main()
