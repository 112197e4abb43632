"""Has PEFT train and save a small adapter, and the model with that adapter merged, for benchmarks/lora.py.

python benchmarks/peft_adapter.py OUT [MODEL] [--steps N]

It needs PEFT, which Baton does not. It writes OUT/adapter and OUT/merged.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.settings import DEFAULT_MODEL
from model_engine.loading.download import locate

WINDOW_TOKENS = 192


def main(out: Path, model: str = typer.Argument(DEFAULT_MODEL), steps: int = 12) -> None:
    torch.manual_seed(0)
    folder = locate(model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.backend_tokenizer.encode("\n".join(topics.values())).ids
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=16,
        lora_alpha=8,
        use_rslora=True,
        rank_pattern={"k_proj": 4, "down_proj": 24},
        alpha_pattern={"v_proj": 16},
    )
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([each for each in trained.parameters() if each.requires_grad], lr=5e-4)
    for step in range(steps):
        start = (len(ids) // 2 - WINDOW_TOKENS) * step // steps  # the second half is kept for the perplexity
        window = torch.tensor([ids[start : start + WINDOW_TOKENS]])
        trained(window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained.save_pretrained(out / "adapter")
    trained.merge_and_unload().save_pretrained(out / "merged")
    tokenizer.save_pretrained(out / "merged")


if __name__ == "__main__":
    typer.run(main)
