import pytest
from transformers import AutoTokenizer

from model_engine.checkpoint import read_config, read_text_model
from proxy.codec import Codec
from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb
from tests.support.tiny import byte_tokenizer

TEXT = "".join(map(chr, range(32, 127))) + " naïve\xa0\xad 語🙂\n\t<|im_end|>"


def test_it_agrees_with_transformers_on_the_real_model(real_model):
    codec, tokenizer = (
        Codec(read_text_model(real_model, read_config(real_model))),
        AutoTokenizer.from_pretrained(real_model),
    )
    messages = [{"role": "user", "content": TEXT + "{{ 7 * 7 }}"}]
    assert codec.encode(TEXT, 999) == tokenizer.encode(TEXT)
    assert (
        codec.encode_chat(messages, 999)
        == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert b"".join(map(codec.token_bytes, codec.encode(TEXT, 999))) == TEXT.encode()


@pytest.mark.parametrize(
    ("template", "message"), [("", "no chat template"), ("{{ raise_exception('Alternate roles') }}", "Alternate roles")]
)
def test_a_missing_or_refusing_template_is_a_clear_error(template, message):
    codec = Codec(pb.TextModel(tokenizer_json=byte_tokenizer().to_str(), chat_template=template))
    with pytest.raises(InvalidRequest, match=message):
        codec.encode_chat([{"role": "user", "content": "x"}], 999)
