"""Writes tools, their calls and their results as ordinary messages, for a chat template that would drop them."""

import json
from collections.abc import Sequence

from proxy.processing.inputs import Json
from proxy.processing.tool_parser import MISTRAL, ToolFormat


def write_tools_as_text(messages: Sequence[Json], tools: Sequence[Json], tool_format: ToolFormat) -> list[Json]:
    """The tools go in the system message, calls in the assistant's content, and results in a user's message."""
    rewritten: list[Json] = []
    previous_role = None
    for message in messages:
        if message["role"] != "tool":
            rewritten.append(_with_calls_in_content(message, tool_format))
        elif previous_role == "tool":  # results share one turn, as some templates insist that roles alternate
            rewritten[-1]["content"] += f"\n{_result_text(message)}"
        else:
            rewritten.append({"role": "user", "content": _result_text(message)})
        previous_role = message["role"]

    if tools:
        instructions = _instructions(tools, tool_format)
        if rewritten[0]["role"] == "system":
            rewritten[0]["content"] += f"\n\n{instructions}"
        else:
            rewritten.insert(0, {"role": "system", "content": instructions})
    return rewritten


def _with_calls_in_content(message: Json, tool_format: ToolFormat) -> Json:
    rewritten = dict(message)
    functions = [call["function"] for call in rewritten.pop("tool_calls", [])]
    parts = [message["content"], _calls_text(functions, tool_format)]
    rewritten["content"] = "\n".join(part for part in parts if part)
    return rewritten


def _result_text(message: Json) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def _instructions(tools: Sequence[Json], tool_format: ToolFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _calls_text([{"name": "the function's name", "arguments": {"parameter": "value"}}], tool_format)
    return f"You can call these functions:\n{listing}\n\nTo call one, answer in this form:\n{example}"


def _calls_text(functions: Sequence[Json], tool_format: ToolFormat) -> str:
    if functions and tool_format == MISTRAL:
        return MISTRAL.opener + json.dumps(functions, ensure_ascii=False)
    return "\n".join(tool_format.write(function["name"], function["arguments"]) for function in functions)
