"""Other models than the default, through a hand-off between real processes, against transformers in float32."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from model_engine.kernels.choose import choose_cpu_kernels
from model_engine.loading.download import locate
from tests.support.offline import PROMPTS, generate
from tests.support.tiny import FAMILIES, Judge, make_tiny_model

TEXT = "In a relay race, four runners take turns to carry a baton round the track. The first starts from blocks, and"


@pytest.mark.parametrize(
    ("name", "is_foreign"), [("HuggingFaceTB/SmolLM2-360M-Instruct", False), ("distilbert/distilgpt2", True)]
)
def test_real_weights(forked, name, is_foreign):
    prompt = AutoTokenizer.from_pretrained(folder := locate(name)).encode(TEXT)
    with forked(name, "--kv-dtype=float32", "--max-batch-tokens=16") as cluster:
        answer = cluster.complete(TEXT, 5)
        assert ("transformers" in cluster.workers()[0]["kernels"]) is is_foreign
    tokens, logprobs = Judge(folder).greedy(prompt, 5, use_cache=True)
    assert (answer.tokens, answer.route["transferred_tokens"]) == (tokens, len(prompt))
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_gemma_3_with_a_vision_tower_runs_as_its_text_model(tmp_path):
    text = make_tiny_model(tmp_path / "text", model_type="gemma3_text", **FAMILIES["gemma3_text"])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=AutoConfig.from_pretrained(text).to_dict(), vision_config=vision
    )
    whole = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model.load_state_dict(AutoModelForCausalLM.from_pretrained(text).model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    ours, alone = (
        generate(folder, choose_cpu_kernels("cpu", 1), PROMPTS[3:4])[0] for folder in (tmp_path / "whole", text)
    )
    assert ours == alone
