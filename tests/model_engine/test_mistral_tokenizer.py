"""A Mistral checkpoint loads the same whether or not mistral-common is installed."""

from transformers.integrations.mistral import tokenizer as mistral
from transformers.models.auto import tokenization_auto

from model_engine.loading.checkpoint import read_config, read_text_model
from tests.support.tiny import TEMPLATE, make_tiny_model


def test_tekken_json_is_passed_over_where_mistral_common_is_installed(tmp_path, monkeypatch):
    folder = make_tiny_model(tmp_path, model_type="mistral")
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    assert read_text_model(folder, read_config(folder)).chat_template == TEMPLATE
