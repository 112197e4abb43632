"""Reads a model's folder: weights through safetensors; config, tokenizer and chat template through transformers."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from model_engine.model_files import weight_files
from serving_core.errors import SetupError
from serving_core.messages import baton_pb2 as pb

_AS_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.")  # in a checkpoint that also has a vision tower
_DEFAULT_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 1 << 31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, 1 << 31),
}


class WeightSource(Protocol):
    def get(self, name: str, *shape: int) -> Tensor: ...

    def has(self, name: str) -> bool: ...


class Weights:
    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, dict[str, tuple[Path, str]]()
        for path in weight_files(folder):
            with _reading(path), safe_open(path, "pt") as file:
                self._files |= {_AS_TEXT_MODEL.sub(r"\1", name): (path, name) for name in list(file.keys())}

    def has(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        """A tensor that may be a view of the file. Copy it and let it go, and the file's pages leave memory."""
        if name not in self._files:
            raise SetupError(f"The checkpoint has no tensor {name}, which its config.json calls for.")
        path, stored_name = self._files[name]
        with _reading(path), safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
        if tensor.shape != shape:
            raise SetupError(
                f"The tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        if tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise SetupError(f"The tensor {name} is {tensor.dtype}. Baton reads float32, float16 and bfloat16.")
        return tensor


def read_config(folder: Path, *, trust_remote_code: bool = False) -> Any:
    with _reading(folder / "config.json"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if config.model_type != "gemma3":
        return config
    for name in ("dtype", "eos_token_id", "quantization_config", "tie_word_embeddings"):  # which are set for the whole
        if (value := getattr(config, name, None)) is not None:
            setattr(config.text_config, name, value)
    return config.text_config


def read_text_model(folder: Path, config: Any, *, trust_remote_code: bool = False) -> pb.TextModel:
    with _reading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
    ends = [getattr(config, "eos_token_id", None), tokenizer.eos_token_id]
    defaults = {}
    if (path := folder / "generation_config.json").is_file():
        with _reading(path):
            generation = json.loads(path.read_bytes())
            ends.append(generation.get("eos_token_id"))
            defaults = _generation_defaults(generation)
    end_ids = [i for end in ends for i in (end if isinstance(end, list) else [end]) if i is not None]
    if not all(isinstance(i, int) and i >= 0 for i in end_ids):
        raise SetupError(f"The model's eos_token_id must be token ids, but its config files give {end_ids}.")
    template = tokenizer.chat_template
    return pb.TextModel(
        tokenizer_json=backend.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        generation_defaults=defaults,
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        end_token_ids=sorted(set(end_ids)),
    )


def _generation_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {name: generation[name] for name in _DEFAULT_RANGES if generation.get(name) is not None}
    for name, value in defaults.items():
        least, most = _DEFAULT_RANGES[name]
        if not isinstance(value, int | float) or not least <= value <= most:
            raise ValueError(f"its {name} is {value!r}, and must be a number from {least} to {most}")
    return defaults | ({"temperature": 0} if generation.get("do_sample") is False else {})


@contextlib.contextmanager
def _reading(what: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries raise whatever the damaged file leads them to
        reason = " ".join(str(error).split())[:300]
        if "trust_remote_code" in str(error):
            reason = "it needs Python code that comes with the model. To run that code, give --trust-remote-code."
        raise SetupError(f"Cannot read {what}: {reason}") from error
