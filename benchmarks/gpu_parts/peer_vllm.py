"""vLLM's offline engine, with its defaults and no server in front."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

from gpu_parts.workload import Workload, run_as_part


def measure(work: Workload, folder: Path) -> dict[str, Any]:
    # One process, so that it all ends at the deadline; no usage reports; no port beyond loopback.
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    engine = LLM(str(folder), load_format="dummy", skip_tokenizer_init=True)

    def seconds(prompts: list[list[int]], count: int) -> float:
        how, start = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True), time.perf_counter()
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], how, use_tqdm=False)
        return time.perf_counter() - start

    decode_s = {}
    for batch in work.batches:
        prompts = work.decode_prompts(batch)
        seconds(prompts, 2)  # caches them
        decode_s[batch] = (seconds(prompts, work.steps + 1) - seconds(prompts, 1)) / work.steps
    prefill_s = statistics.median(seconds([work.tokens(work.prompt)], 1) for _ in range(5))
    return {"decode_s": decode_s, "prefill_s": prefill_s}


if __name__ == "__main__":
    run_as_part(measure)
