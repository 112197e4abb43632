"""Writes what a request demands of its answer's form as one grammar, in llguidance's Lark dialect."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import orjson
from llguidance import regex_to_lark

from proxy import limits
from proxy.api.openai.protocol import Function, Generation, Json
from proxy.processing import json_schemas
from proxy.processing.chat_history import SHORT_ID_CHARS
from proxy.processing.mistral_tool_parser import MistralToolParser
from proxy.processing.reasoning_parser import THINK, ReasoningFormat, ReasoningParser
from proxy.processing.tool_parser import MISTRAL, ToolFormat, ToolParser
from serving_core.errors import InvalidRequest

# Where any amount of space is allowed, a model can fall into writing nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class ToolConfig:
    """The tool calls that an answer may or must have."""

    form: ToolFormat
    functions: Sequence[Function]  # that may be called
    required: bool
    several: bool
    shown_others: bool = False  # the prompt has tools that may not be called

    @property
    def needs_grammar(self) -> bool:
        return self.required or self.shown_others or not self.several or any(f.strict for f in self.functions)

    def reader(self) -> ToolParser | MistralToolParser:
        names = {function.name for function in self.functions}
        return MistralToolParser(names) if self.form == MISTRAL else ToolParser(self.form, names)

    def new_id(self) -> str:
        """An id for a call, which the model's template takes back."""
        digits = secrets.token_hex(12)
        return digits[:SHORT_ID_CHARS] if self.form == MISTRAL else f"call_{digits}"


@dataclass(frozen=True)
class ReasoningConfig:
    """An answer may start with a thought, which is kept apart from its content."""

    opened: bool  # by the prompt
    form: ReasoningFormat = THINK

    def reader(self) -> ReasoningParser:
        return ReasoningParser(self.form, opened=self.opened)


@dataclass(frozen=True)
class Constraint:
    grammar: str
    param: str  # the field to blame


def constraint_of(
    body: Generation,
    calling: ToolConfig | None,
    thinking: ReasoningConfig | None,
    token_of: Callable[[str], int | None],
) -> Constraint | None:
    """`token_of` gives the id of a marker such as <tool_call>, if the tokenizer has one token for it."""

    def marker(text: str) -> str:
        return _literal(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def up_to(name: str, text: str) -> str:
        """Any text, and then the marker."""
        return f"{name}[lazy]: ANY {_literal(text)}" if token_of(text) is None else f"{name}: TEXT {marker(text)}"

    content, param = _content(body)
    # With forcing, text that spells an added token could only be written as that token, which is not text to it.
    rules = ['%llguidance {"no_forcing": true}', "ANY: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]
    if calling and (content or calling.needs_grammar):
        param, opener = param if content and not calling.required else "tools", calling.form.opener
        rules += _call_rules(calling, marker)
        if calling.required or content:
            rules.append(
                f"answer: {marker(opener) if opener else ''} calls" + ("" if calling.required else " | content")
            )
        elif opener:
            rules += [f"answer: {'ANY' if token_of(opener) is None else 'TEXT'} | lead calls", up_to("lead", opener)]
        else:
            rules.append(r"answer: SPACE? (/[^{\s](?s:.*)/ | calls)")
    elif content:
        rules.append("answer: content")
    else:
        return None
    if content:
        rules.append(f"content: {content}")
    # Text may not spell a marker that is a token out of smaller ones, as the grammar would not see it.
    tags = thinking.form if thinking else THINK
    markers = [text for text in (tags.closer, calling.form.opener if calling else "") if token_of(text) is not None]
    rules.append("TEXT: ANY" + "".join(f" & ~(ANY {_literal(text)} ANY)" for text in markers))
    if thinking:
        thought = "thought SPACE?" if thinking.opened else f"({marker(tags.opener)} thought SPACE?)?"
        rules += [f"start: {thought} answer", up_to("thought", tags.closer)]
    else:
        rules.append("start: answer")
    if len((grammar := "\n".join(rules)).encode()) > limits.SCHEMA_BYTES:
        raise InvalidRequest(f"{param} is over the limit of {limits.SCHEMA_BYTES >> 20} MiB.", param)
    return Constraint(grammar, param)


def _content(body: Generation) -> tuple[str, str]:
    """The rule for an answer that is not a call, if there is one, and the field that gives it."""
    form, structured = body.response_format, body.structured_outputs
    if structured and form.type != "text":
        raise InvalidRequest("Give response_format or structured_outputs, not both.", "structured_outputs")
    if structured is None:
        if form.type == "text":
            return "", ""
        return _json(form.json_schema.body if form.json_schema else _ANY_OBJECT), "response_format"
    if structured.regex is not None:
        if (len(structured.regex) - len(structured.regex.rstrip("\\"))) % 2:
            raise InvalidRequest("structured_outputs.regex ends in a lone backslash.", "structured_outputs.regex")
        return f"/{regex_to_lark(structured.regex or '()', 'd')}/", "structured_outputs.regex"
    if structured.choice:
        return "CHOICE\nCHOICE: " + " | ".join(map(_literal, structured.choice)), "structured_outputs.choice"
    return _json(_ANY_OBJECT if structured.json_schema is None else structured.json_schema), "structured_outputs.json"


def _call_rules(calling: ToolConfig, marker: Callable[[str], str]) -> list[str]:
    """`calls` starts just after the first opener."""
    form, alternatives = calling.form, []
    for function in calling.functions:
        head = f'{{"name": "{function.name}", "{form.arguments_key}": '
        schema = {"properties": {}} if function.parameters is None else function.parameters
        held_to = _ANY_OBJECT | schema if function.strict or calling.required else _ANY_OBJECT
        alternatives.append(f'{_literal(head)} {_json(held_to, lenient=not function.strict)} "}}"')
    named = "named: " + "\n  | ".join(alternatives)
    if form == MISTRAL:
        more = f"({_literal(form.separator)} named)*" if calling.several else ""
        return [f'calls: " "? "[" named {more} "]"', named]
    call = rf'"\n" named "\n" {marker(form.closer)}' if form.opener else "named"
    more = f"({_literal(form.separator)} {marker(form.opener) if form.opener else ''} call)*" if calling.several else ""
    return [f"calls: call {more}", f"call: {call}", named]


def _json(schema: Json, *, lenient: bool = False) -> str:
    """A `lenient` schema has the keywords that llguidance lacks ignored, not refused."""
    schema = orjson.loads(orjson.dumps(schema))  # a copy to change
    json_schemas.close_objects(schema)
    if lenient:
        json_schemas.drop_backtracking_patterns(schema)
    options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + orjson.dumps(schema | {"x-guidance": options}).decode()


def _literal(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")
