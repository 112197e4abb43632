import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from model_engine.loading.checkpoint import read_config, read_text_model
from proxy.processing.chat_template import ChatTemplate
from proxy.processing.inputs import ChatInput
from proxy.processing.tokenizer import Tokenizer
from serving_core.rpc import baton_pb2 as pb
from tests.support.tiny import byte_tokenizer

TEXT = "".join(map(chr, range(32, 127))) + " naïve\xa0\xad 語🙂\n\t<|im_end|>"


def test_it_agrees_with_transformers_on_the_real_model(real_model):
    tokenizer = Tokenizer(read_text_model(real_model, read_config(real_model)))
    reference = AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "user", "content": TEXT + "{{ 7 * 7 }}"}]
    assert tokenizer.encode(TEXT, 999) == reference.encode(TEXT)
    template = ChatTemplate(read_text_model(real_model, read_config(real_model)))
    rendered = template.render(template.input_of(ChatInput(messages)))
    assert rendered == reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(TEXT, 999))) == TEXT.encode()


@pytest.mark.parametrize(
    ("text", "add", "count"), [("a", True, 1), ("<s>a", True, 1), ("<s>a", False, 1), ("a", False, 0)]
)
def test_a_prompt_has_one_bos(text, add, count):
    backend = byte_tokenizer()
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    tokenizer = Tokenizer(pb.TextModel(tokenizer_json=backend.to_str(), special_tokens={"bos_token": "<s>"}))
    assert tokenizer.encode(text, 99, add_special_tokens=add).count(257) == count


def test_parsed_tags_are_text_even_where_they_are_special():
    backend = byte_tokenizer()
    backend.add_special_tokens(["<tool_call>", "</think>"])
    tokenizer = Tokenizer(pb.TextModel(tokenizer_json=backend.to_str()))
    assert tokenizer.decode(tokenizer.encode("</think><end><tool_call>", 99)) == "</think><tool_call>"
