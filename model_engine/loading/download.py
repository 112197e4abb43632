"""Finds a model's files, by folder or by Hugging Face name. It imports no torch, so a wrong name fails at once."""

import json
import re
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, model_info, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from serving_core.errors import SetupError

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SMALL_FILES, _WEIGHTS = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"], ["model*.safetensors"]
_TRAINING_LOGS = ["*_results.json", "trainer_state.json"]
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def locate(model: str, *, config_alone: bool = False, with_code: bool = False) -> Path:
    """The folder that holds `model`. A complete copy in the cache is used without asking the hub.

    With `config_alone`, no weights are fetched, and nothing but the config is required.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise SetupError(f"{model!r} is neither a folder nor a Hugging Face name such as ORG/MODEL.")
        patterns = _SMALL_FILES + ([] if config_alone else _WEIGHTS) + (["*.py"] if with_code else [])
        # The cache cannot tell whether a model has code that an earlier download left out.
        cached = None if with_code else _cached(model, patterns, config_alone)
        folder = cached or _download(model, patterns, config_alone)
    if missing := _missing(folder, config_alone):
        raise _lacks(model, missing)
    return folder


def weight_files(folder: Path) -> list[Path]:
    if not (index := folder / _INDEX).is_file():
        return [folder / _SINGLE]
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SetupError(f"{index} is not a safetensors index ({error!r}). Download the model again.") from None


def stored_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZERS)


def _missing(folder: Path, config_alone: bool) -> str | None:
    for path in (folder / "config.json", *([] if config_alone else weight_files(folder))):
        if not path.is_file():
            return path.name
    return None if config_alone or has_tokenizer(folder) else _TOKENIZERS[0]


def _lacks(model: str, file: str) -> SetupError:
    return SetupError(f"The model {model!r} has no {file}. Baton needs a config, a tokenizer and safetensors.")


def _cached(name: str, patterns: list[str], config_alone: bool) -> Path | None:
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except (OSError, ValueError):
        return None
    # A download that was cut short may lack the file that holds the chat template.
    return None if _missing(folder, config_alone) or not (folder / "tokenizer_config.json").is_file() else folder


def _status(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)


def _fetch(name: str, patterns: list[str], config_alone: bool) -> Path:
    """Some mirrors serve a model's files but not the listing that a snapshot needs. Then each is asked for by name."""
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns))
        if not _missing(folder, config_alone):  # without a listing, it gives what an earlier download left
            return folder
    except errors.LocalEntryNotFoundError as error:
        if _status(error) != 404:
            raise
    files = [file.rfilename for file in model_info(name).siblings or []]
    wanted = set(filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=_TRAINING_LOGS))
    if "config.json" not in wanted:
        raise _lacks(name, "config.json")
    # The weights come last, so that a download that is cut short never looks complete.
    for file in sorted(wanted, key=lambda file: file.endswith(".safetensors")):
        try:
            hf_hub_download(name, file)
        except errors.EntryNotFoundError:
            raise SetupError(f"The hub lists {file} for the model {name!r}, but did not send it. Try again.") from None
    return Path(hf_hub_download(name, "config.json", local_files_only=True)).parent


def _download(name: str, patterns: list[str], config_alone: bool) -> Path:
    try:
        return _fetch(name, patterns, config_alone)
    except SetupError:
        raise
    except errors.GatedRepoError:
        raise SetupError(f"The model {name!r} is gated. Accept its terms on Hugging Face and set HF_TOKEN.") from None
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the file system's
        if isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403, 404):
            raise SetupError(
                f"There is no folder or Hugging Face model {name!r}. Check the name, or set HF_TOKEN if it is private."
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"The model {name!r} is not a folder or in the cache, and its download failed: {reason}"
        ) from None
