"""Random walks through each grammar, read back as a client would get them."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from proxy.api.openai.protocol import Completion, Function
from proxy.errors import ApiError
from proxy.processing.grammar_check import GrammarChecker
from proxy.processing.reasoning_parser import ReasoningParser
from proxy.processing.structured_output import ReasoningConfig, ToolConfig, constraint_of
from proxy.processing.tokenizer import Tokenizer
from proxy.processing.tool_parser import HERMES, LLAMA_3, MISTRAL
from serving_core.logits.grammar import Grammars
from serving_core.rpc import baton_pb2 as pb
from tests.support.tiny import END, byte_tokenizer

PLACE = {
    "$defs": {"unit": {"enum": ["°C", 'a"\\b']}},
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["unit"],
}
FUNCTIONS = [Function(name="weather", parameters=PLACE, strict=True), Function(name="now", strict=True)]
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]"]


class Model:
    def __init__(self, markers):
        tokenizer = byte_tokenizer()
        tokenizer.add_tokens(markers)
        self.text, self.vocab = pb.TextModel(tokenizer_json=tokenizer.to_str(), end_token_ids=[END]), 300
        self.codec, self.grammars = Tokenizer(self.text), Grammars(self.text, self.vocab)

    def matcher(self, calling=None, thinking=None, **fields):
        constraint = constraint_of(Completion(prompt="x", **fields), calling, thinking, self.codec.token_of)
        return self.grammars.compile(constraint.grammar)

    def accepts(self, text, **demands):
        matcher = self.matcher(**demands)
        return matcher.consume_tokens(self.codec.encode(text, 999)) and matcher.is_accepting()

    def walks(self, **demands):
        for rng in map(random.Random, range(40)):
            matcher, tokens = self.matcher(**demands), []
            while tokens[-1:] != [END]:
                allowed = np.flatnonzero(
                    np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                )
                tokens.append(int(rng.choice(allowed)))
                assert matcher.consume_token(tokens[-1])
            yield self.codec.decode(tokens)


@pytest.fixture(scope="module", params=[[], MARKERS], ids=["markers spelt", "markers as tokens"])
def model(request):
    return Model(request.param)


def test_json_regex_and_choice(model):
    schema = {"type": "object"} | PLACE
    for text in model.walks(response_format={"type": "json_schema", "json_schema": {"schema": schema}}):
        jsonschema.validate(json.loads(text), schema)
    assert all(
        re.fullmatch(r"[0-9]{2}/(é|\n)", text) for text in model.walks(structured_outputs={"regex": "\\d{2}/(é|\n)"})
    )
    choices = ["", "a|b", '"\\/\x7f\x00🙂', "a<end>b", "<think>"]
    assert set(model.walks(structured_outputs={"choice": choices})) == set(choices)
    constant = {"properties": {"a": {}}, "const": {"a": 1, "b": 2}}
    assert model.accepts('{"a": 1, "b": 2}', structured_outputs={"json": constant})
    any_object = {"response_format": {"type": "json_object"}}
    assert model.accepts('{"a": [1, {}]}', **any_object) and not model.accepts("[1]", **any_object)


@pytest.mark.parametrize("form", [HERMES, LLAMA_3, MISTRAL])
@pytest.mark.parametrize("several", [False, True])
def test_required_calls(model, form, several):
    counts, names = set(), set()
    calling = ToolConfig(form, FUNCTIONS, required=True, several=several)
    for text in model.walks(calling=calling):
        reader = calling.reader()
        found = reader.push(text)
        assert not found.content + reader.finish()
        for call in found.calls:
            jsonschema.validate(json.loads(call.arguments), PLACE if call.name == "weather" else {"maxProperties": 0})
        counts, names = counts | {len(found.calls)}, names | {call.name for call in found.calls}
    assert min(counts) == 1 and (max(counts) > 1) == several and names == {"weather", "now"}


@pytest.mark.parametrize("form", [HERMES, LLAMA_3])
def test_optional_strict_calls(model, form):
    calling, good = ToolConfig(form, FUNCTIONS, required=False, several=False), form.write("weather", {"unit": "°C"})
    assert all(model.accepts(text, calling=calling) for text in ("Just <b>text</b>", good))
    assert not any(
        model.accepts(text, calling=calling) for text in (good.replace("°C", "K"), good + form.separator + good)
    )
    assert form is LLAMA_3 or model.accepts(f"First, text.\n{good}", calling=calling)
    either = {"calling": calling, "structured_outputs": {"choice": ["yes"]}}
    assert [model.accepts(text, **either) for text in (good, "yes", "no")] == [True, True, False]


def test_plain_optional_calls_need_no_grammar(model):
    calling = ToolConfig(HERMES, [Function(name="f")], required=False, several=True)
    assert constraint_of(Completion(prompt="x"), calling, ReasoningConfig(False), model.codec.token_of) is None


@pytest.mark.parametrize(("opened", "start"), [(False, "<think>"), (True, "")])
def test_a_thought_may_come_before_the_form(model, opened, start):
    demands = {"thinking": ReasoningConfig(opened), "structured_outputs": {"choice": ["yes"]}}
    assert model.accepts(text := f"{start}a < b</think>\n\nyes", **demands)
    assert ReasoningParser(opened=opened).push(text, last=True) == ("a < b", "yes")
    assert not model.accepts(f"{start}a</think>no", **demands) and model.accepts("yes", **demands) != opened


async def test_a_hostile_grammar_costs_only_the_helper():
    model = Model([])
    checker = GrammarChecker(model.text, model.vocab, cpu_s=1.5)
    chain = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(15000)} | {"15000": {}}
    for fields, message in [
        ({"json": {"$ref": "#/$defs/0", "$defs": chain}}, "too large or too deeply nested"),
        ({"regex": "a?" * 100_000}, "takes over 1.5 s"),
        ({"regex": "("}, "unclosed group"),
        ({"json": {"$ref": "#"}}, "no text can satisfy it"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
    ]:
        constraint = constraint_of(Completion(prompt="x", structured_outputs=fields), None, None, model.codec.token_of)
        with pytest.raises(ApiError, match=message) as refusal:
            await checker.check(constraint.grammar, constraint.param)
        assert (refusal.value.status, refusal.value.param) == (400, f"structured_outputs.{next(iter(fields))}")
    await checker.check('start: "a"', "")
    await checker.close()
