"""Writes what a request demands of its answer's form as one grammar, in llguidance's Lark dialect.

The grammar's rules are:

    start      optional `reasoning`, and then the `answer`
    answer     `content`, `calls`, or free text that may lead to `calls`
    content    the structured output that the client asked for
    calls      tool calls, from just after the first opening tag
"""

import orjson
from llguidance import regex_to_lark

from proxy import limits
from proxy.processing import json_schemas
from proxy.processing.inputs import ChoiceOutput, Json, JsonOutput, StructuredOutput, ToolDefinition
from proxy.processing.reasoning_parser import THINK
from proxy.processing.request import Constraint, ReasoningConfig, ToolConfig
from proxy.processing.tokenizer import Tokenizer
from proxy.processing.tool_parser import MISTRAL
from serving_core.errors import InvalidRequest

_COMMON_RULES = [
    # With forcing, text that spells an added token could only be written as that token, which is not text to it.
    '%llguidance {"no_forcing": true}',
    "ANY: /(?s:.*)/",
    r"SPACE: /[ \n]{1,4}/",
]
# Where any amount of space is allowed, a model can fall into writing nothing else.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}


def build_constraint(
    tokenizer: Tokenizer,
    output: StructuredOutput | None = None,
    tool_config: ToolConfig | None = None,
    reasoning_config: ReasoningConfig | None = None,
) -> Constraint | None:
    """The grammar for an answer, or None if any text will do."""
    if output is None and not (tool_config and tool_config.needs_grammar):
        return None
    writer = _RuleWriter(tokenizer)
    rules = list(_COMMON_RULES)
    if tool_config:
        rules += writer.call_rules(tool_config)
        rules += writer.answer_rules(tool_config, has_content=output is not None)
    else:
        rules.append("answer: content")
    if output:
        rules.append(f"content: {_content_expression(output)}")
    rules.append(writer.text_rule(tool_config, reasoning_config))
    rules += writer.start_rules(reasoning_config)
    grammar = "\n".join(rules)

    calls_are_required = tool_config is not None and tool_config.required
    param = "tools" if output is None or calls_are_required else output.param
    if len(grammar.encode()) > limits.SCHEMA_BYTES:
        raise InvalidRequest(f"{param} is over the limit of {limits.SCHEMA_BYTES >> 20} MiB.", param)
    return Constraint(grammar, param)


class _RuleWriter:
    """Writes the rules that have tags such as <tool_call>, which a tokenizer may or may not have one token for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def start_rules(self, reasoning_config: ReasoningConfig | None) -> list[str]:
        if reasoning_config is None:
            return ["start: answer"]
        tags = reasoning_config.format
        reasoning = "reasoning SPACE?"
        if not reasoning_config.opened:
            channel_name = _literal(tags.channel_name) if tags.channel_name else ""
            reasoning = f"({self._tag(tags.opener)} {channel_name} {reasoning})?"
        return [f"start: {reasoning} answer", self._text_up_to("reasoning", tags.closer)]

    def answer_rules(self, tool_config: ToolConfig, *, has_content: bool) -> list[str]:
        opener = tool_config.format.opener
        if tool_config.required:
            return [f"answer: {self._tag(opener)} calls"]
        if has_content:
            return [f"answer: {self._tag(opener)} calls | content"]
        if not opener:  # an answer that starts with a brace is a call
            return [r"answer: SPACE? (/[^{\s](?s:.*)/ | calls)"]
        free_text = "TEXT" if self._is_token(opener) else "ANY"
        return [f"answer: {free_text} | lead calls", self._text_up_to("lead", opener)]

    def call_rules(self, tool_config: ToolConfig) -> list[str]:
        tool_format = tool_config.format
        separator = _literal(tool_format.separator)
        named = "named: " + "\n  | ".join(_call_expression(tool, tool_config) for tool in tool_config.tools)
        if tool_format == MISTRAL:
            more = f"({separator} named)*" if tool_config.parallel else ""
            return [f'calls: " "? "[" named {more} "]"', named]
        call = rf'"\n" named "\n" {self._tag(tool_format.closer)}' if tool_format.opener else "named"
        more = f"({separator} {self._tag(tool_format.opener)} call)*" if tool_config.parallel else ""
        return [f"calls: call {more}", f"call: {call}", named]

    def text_rule(self, tool_config: ToolConfig | None, reasoning_config: ReasoningConfig | None) -> str:
        """Free text may not spell out of smaller tokens a tag that is one token, as the grammar would not see it."""
        tags = [reasoning_config.format.closer if reasoning_config else THINK.closer]
        if tool_config:
            tags.append(tool_config.format.opener)
        exclusions = [f" & ~(ANY {_literal(tag)} ANY)" for tag in tags if self._is_token(tag)]
        return "TEXT: ANY" + "".join(exclusions)

    def _text_up_to(self, rule_name: str, tag: str) -> str:
        """A rule for any text, and then the tag."""
        if self._is_token(tag):
            return f"{rule_name}: TEXT {self._tag(tag)}"
        return f"{rule_name}[lazy]: ANY {_literal(tag)}"

    def _tag(self, tag: str) -> str:
        if not tag:
            return ""
        token_id = self._tokenizer.added_token_id(tag)
        return _literal(tag) if token_id is None else f"<[{token_id}]>"

    def _is_token(self, tag: str) -> bool:
        return self._tokenizer.added_token_id(tag) is not None


def _content_expression(output: StructuredOutput) -> str:
    if isinstance(output, JsonOutput):
        return _json(output.schema)
    if isinstance(output, ChoiceOutput):
        return "CHOICE\nCHOICE: " + " | ".join(map(_literal, output.choices))
    trailing_backslashes = len(output.pattern) - len(output.pattern.rstrip("\\"))
    if trailing_backslashes % 2:
        raise InvalidRequest(f"{output.param} ends in a lone backslash.", output.param)
    return f"/{regex_to_lark(output.pattern or '()', 'd')}/"


def _call_expression(tool: ToolDefinition, tool_config: ToolConfig) -> str:
    """One tool's call as a JSON object, with the name first."""
    head = f'{{"name": "{tool.name}", "{tool_config.format.arguments_key}": '
    schema: Json = _ANY_OBJECT
    if tool.strict or tool_config.required:
        schema = schema | ({"properties": {}} if tool.parameters is None else tool.parameters)
    return f'{_literal(head)} {_json(schema, lenient=not tool.strict)} "}}"'


def _json(schema: Json, *, lenient: bool = False) -> str:
    """A `lenient` schema has the keywords that llguidance lacks ignored, not refused."""
    schema = orjson.loads(orjson.dumps(schema))  # a copy to change
    json_schemas.close_objects(schema)
    if lenient:
        json_schemas.drop_backtracking_patterns(schema)
    options = _JSON_SPACING | {"lenient": lenient, "coerce_one_of": lenient}
    return "%json " + orjson.dumps(schema | {"x-guidance": options}).decode()


def _literal(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", r"\u007f")
