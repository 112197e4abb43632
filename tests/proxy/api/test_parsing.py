"""A body's bytes: what is accepted, and what the error says of the rest."""

import pytest

from proxy import limits
from proxy.api.openai.parsing import parse, read_json_object
from proxy.api.openai.protocol import Completion
from proxy.errors import ApiError

BODY = '{"prompt": "café"}'


@pytest.mark.parametrize(
    "raw", [BODY.encode(), BODY.encode("utf-8-sig"), f" {BODY}\r\n".encode(), rb'{"prompt": "caf\u00e9"}']
)
def test_a_body_as_clients_and_editors_write_it(raw):
    assert parse(Completion, raw).prompt == ["café"]


def test_an_escaped_pair_of_surrogates_is_one_character():
    assert parse(Completion, rb'{"prompt": "\ud83d\ude42"}').prompt == ["🙂"]


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (BODY.encode("latin-1"), ["not UTF-8", "byte 15 is 0xe9"]),
        (BODY.encode("utf-16"), ["not UTF-8", "byte 0 is 0xff"]),
        ('{"語": 1,\n"stop": ["a", "\\ud800"]}'.encode(), ["surrogate", "line 2 column 16", '"a", "\\\\ud800"']),
        (rb'{"\udc00": 1}', ["surrogate", "line 1 column 3"]),
        (b'{"top_p": NaN}', ["line 1 column 11", '"top_p": NaN']),
        (b'{"logit_bias": {"1": -1e999}}', ["infinity", '{"1": -1e999}']),
        (b"[" * 100_000, ["depth limit"]),
        (b"", ["empty"]),
        (b"[]", ["must be a JSON object"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_error_says_what_is_wrong_and_where(raw, words):
    with pytest.raises(ApiError) as refusal:
        read_json_object(raw)
    message = str(refusal.value)
    assert refusal.value.status == 400
    assert [word for word in words if word not in message] == []
    assert len(message) < 200


def test_nesting_is_limited():
    def nested(depth):
        return b'{"a": %b}' % (b"[" * depth + b"]" * depth)

    assert "a" in read_json_object(nested(limits.NESTING))
    with pytest.raises(ApiError, match="a: nested more than") as refusal:
        read_json_object(nested(limits.NESTING + 1))
    assert refusal.value.param == "a"
