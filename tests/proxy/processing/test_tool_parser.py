import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.processing.reasoning_parser import ReasoningParser
from proxy.processing.tool_parser import HERMES, LLAMA_3, ToolParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "}\\"</tool_call>"}}\n</tool_call>'
ARGUMENTS = '{"x": "}\\"</tool_call>"}'


def read(form, pieces):
    reader, content, calls = ToolParser(form, {"f", "g"}), "", []
    for piece in pieces:
        found = reader.push(piece)
        content += found.content
        for part in found.calls:
            assert part.index == len(calls) - (part.name is None)
            calls += [(part.name, "")] if part.name is not None else []
            calls[-1] = calls[-1][0], calls[-1][1] + part.arguments
    return content + reader.finish(), calls


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [("f", ARGUMENTS)] * 2),
        (HERMES, f"{CALL} Done. ", " Done.", [("f", ARGUMENTS)]),
        (HERMES, '<tool_call>{"arguments": {"x": 1}, "name": "g"}</tool_call>', "", [("g", '{"x": 1}')]),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{\\"x\\": 1}"}', "", [("g", '{"x": 1}')]),
        (HERMES, '<tool_call>{"name": "unknown"}</tool_call>', "", [("unknown", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}\n</tool_call>Hi', "Hi", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": [1,', "", [("f", '{"x": [1,')]),
        (
            LLAMA_3,
            '{"name": "f", "parameters": {"x": 1}}; {"name": "g", "parameters": {}}',
            "",
            [("f", '{"x": 1}'), ("g", "{}")],
        ),
        (LLAMA_3, '\n{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
    ],
)
def test_calls_are_found(form, text, content, calls):
    assert read(form, [text]) == read(form, text) == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a < b <tool_ca"),
        (HERMES, "Use <tool_call> tags. \n"),
        (HERMES, '<tool_call>{"nam": 1}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f'),
        (HERMES, '<tool_call>{"arguments": {"x": "\\ud800"}, "name": "f"}'),
        (LLAMA_3, '{"name": "Ada", "parameters": {"born": 1815}}'),
        (LLAMA_3, '{"name": "f", "age": 3}'),
        (LLAMA_3, 'It is {"name": "f", "parameters": {}}'),
    ],
)
def test_what_is_no_call_is_content(form, text):
    assert read(form, text) == (text, [])


def test_arguments_stream_before_the_call_ends():
    reader = ToolParser(HERMES, {"f"})
    assert [(part.name, part.arguments) for part in reader.push(CALL[: CALL.index('"}')]).calls] == [("f", '{"x": ')]
    assert not reader.complete and reader.push("1}").calls and reader.complete


FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", '{"name": "f", "arguments": {', *'{}"\\ \n;<a']
cut_texts = (
    st.lists(st.sampled_from(FRAGMENTS))
    .map("".join)
    .flatmap(
        lambda text: st.lists(st.integers(0, len(text))).map(
            lambda cuts: [text[a:b] for a, b in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True)]
        )
    )
)


@settings(max_examples=400)
@given(cut_texts, st.sampled_from([HERMES, LLAMA_3]))
def test_streamed_calls_equal_whole_ones_and_no_text_is_lost(pieces, form):
    content, calls = read(form, pieces)
    assert (content, calls) == read(form, ["".join(pieces)])
    assert calls or content == "".join(pieces)


@given(
    st.dictionaries(st.text(), st.text() | st.dictionaries(st.text(), st.integers())),
    st.sampled_from([HERMES, LLAMA_3]),
)
def test_any_written_call_is_read_back(arguments, form):
    content, [(name, text)] = read(form, form.write("f", arguments))
    assert (content, name, json.loads(text)) == ("", "f", arguments)


def think(pieces, opened=False):
    reader = ReasoningParser(opened=opened)
    parts = [*map(reader.push, pieces[:-1]), reader.push(pieces[-1], last=True)]
    return tuple("".join(texts) for texts in zip(*parts, strict=True))


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>a < b</think>\n\nYes <think>", False, ("a < b", "Yes <think>")),
        ("hm</think>Yes", True, ("hm", "Yes")),
        ("<think>cut </thi", False, ("cut </thi", "")),
        (" <thin", False, ("", " <thin")),
        ("No </think>", False, ("", "No </think>")),
    ],
)
def test_reasoning_is_separated(text, opened, expected):
    assert think(text, opened) == think([text], opened) == expected


@settings(max_examples=300)
@given(cut_texts, st.booleans())
def test_streamed_reasoning_equals_whole(pieces, opened):
    assert think(pieces, opened) == think(["".join(pieces)], opened)
