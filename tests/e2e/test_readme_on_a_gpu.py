import os
import re
from pathlib import Path

import pytest

from tests.support.cluster import serving

README = Path(__file__).parents[2] / "README.md"


@pytest.mark.gpu
@pytest.mark.usefixtures("real_model")
def test_the_readme_example_answers_with_real_weights_split_on_one_card(capsys):
    example = re.search(r"```python\n(from openai .*?)```", README.read_text(), re.DOTALL)[1]
    assert "http://127.0.0.1:8000/v1" in example and "max_tokens=64," in example
    one_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    flags = ["--device=cuda", "--split=always", "--gpu-memory-fraction=0.1"]  # other tests share the card
    with serving("up", *flags, env=os.environ | {"CUDA_VISIBLE_DEVICES": one_card}) as cluster:
        assert [worker["kernels"] for worker in cluster.workers()] == ["triton"] * 2
        example = example.replace("http://127.0.0.1:8000", cluster.url)
        example = example.replace("max_tokens=64,", "max_tokens=64, temperature=0,")
        variables = {}
        exec(example, variables)
    assert "The capital of France is Paris" in capsys.readouterr().out
    route = variables["chunk"].baton
    assert route["prefill_worker"] and route["prefill_worker"] != route["decode_worker"]
    assert route["transferred_tokens"] > 0 and route["recomputed_tokens"] == 0
