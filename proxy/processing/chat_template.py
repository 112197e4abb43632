"""From a conversation to a prompt's text, in Jinja's sandbox."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from proxy.processing import chat_history, reasoning_parser
from proxy.processing.inputs import ChatInput, Json, ToolDefinition
from proxy.processing.mistral_tool_parser import write_call_list, writes_call_lists
from proxy.processing.tool_parser import HERMES, MISTRAL, ToolFormat, format_of
from serving_core.errors import InvalidRequest
from serving_core.rpc import baton_pb2 as pb

# Arguments of the renderer's own. As variables, they would let a client swap the template or its input.
_RESERVED = {
    *("chat_template", "conversations", "messages", "tools", "documents", "self"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "text", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class TemplateInput:
    """A conversation as plain JSON, with the template that it goes into."""

    source: str
    messages: list[Json]
    tools: list[Json]
    variables: Json = field(default_factory=dict)  # the client's
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """A model's chat template, or its two, and what they show of how the model writes calls and thoughts."""

    def __init__(self, model: pb.TextModel, override: str | None = None, tool_format: ToolFormat | None = None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # a second to import

        self._render, self._special_tokens = render_jinja_template, dict(model.special_tokens)
        self._plain = override or model.chat_template
        self._with_tools = override or model.tool_template or model.chat_template
        self._knows_tools = bool(re.search(r"\btools\b", self._with_tools))
        self.source = f"{self._plain}\n{self._with_tools}"
        self.tool_format = tool_format or self._own_tool_format()
        self.reasoning_format = reasoning_parser.detect_reasoning_format(self.source)
        self._fixes = {
            source: chat_history.fixes_for(functools.partial(self._accepts, source))
            for source in {self._plain, self._with_tools}
        }

    def input_of(self, chat: ChatInput) -> TemplateInput:
        messages = list(chat.messages)
        source = self._with_tools if chat.tools or _has_calls(messages) else self._plain
        if not source:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start Baton with --chat-template.", "messages"
            )
        if "developer" not in source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        return TemplateInput(
            source,
            messages,
            tools=[_template_tool(tool) for tool in chat.tools],
            variables=self._variables(chat, source),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def render(self, given: TemplateInput) -> str:
        """A history is reshaped only if the template refuses it as it is."""
        if not self._knows_tools and (given.tools or _has_calls(given.messages)):
            messages = _spell_out_tools(given.messages, given.tools, self.tool_format or HERMES)
            given = replace(given, messages=messages, tools=[])
        try:
            return self._run(given)
        except InvalidRequest:
            messages = given.messages
            for fix in self._fixes[given.source]:
                messages = fix(messages)
            if messages == given.messages:
                raise
        return self._run(replace(given, messages=messages))

    def _run(self, given: TemplateInput) -> str:
        try:
            rendered, _ = self._render(
                [given.messages],
                tools=given.tools or None,
                chat_template=given.source,
                add_generation_prompt=given.add_generation_prompt,
                continue_final_message=given.continue_final_message,
                **self._special_tokens | given.variables,
            )
        except Exception as error:  # a template is a program, and may raise anything at messages that it dislikes
            reason = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"The model's chat template refused these messages: {reason}", "messages") from None
        return str(rendered[0])

    def _accepts(self, source: str, messages: list[Json]) -> bool:
        has_tools = self._knows_tools and source == self._with_tools
        try:
            self._run(TemplateInput(source, messages, [_SAMPLE_TOOL] if has_tools else []))
        except InvalidRequest:
            return False
        return True

    def _own_tool_format(self) -> ToolFormat | None:
        if not self._knows_tools:
            return HERMES
        return MISTRAL if writes_call_lists(self._with_tools) else format_of(self._with_tools)

    def _variables(self, chat: ChatInput, template: str) -> Json:
        if reserved := sorted(_RESERVED & chat.template_variables.keys()):
            raise InvalidRequest(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if chat.reasoning_effort is None:
            return chat.template_variables
        if "reasoning_effort" in template:
            return {"reasoning_effort": chat.reasoning_effort} | chat.template_variables
        if "enable_thinking" in template:
            return {"enable_thinking": chat.reasoning_effort != "none"} | chat.template_variables
        if chat.reasoning_effort == "none":
            return chat.template_variables
        raise InvalidRequest("This model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")


def _template_tool(tool: ToolDefinition) -> Json:
    """A tool in the form that transformers' chat templates take."""
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return {"type": "function", "function": function}


def _has_calls(messages: Sequence[Json]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def _write_calls(form: ToolFormat, functions: Sequence[Json]) -> str:
    if functions and form == MISTRAL:
        return write_call_list(functions)
    return "\n".join(form.write(**function) for function in functions)


def _spell_out_tools(messages: Sequence[Json], tools: Sequence[Json], form: ToolFormat) -> list[Json]:
    """For a template that would drop them: the tools, the calls and their results as ordinary messages."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":  # some templates insist that roles alternate
                plain[-1]["content"] += f"\n{result}"
            else:
                plain.append({"role": "user", "content": result})
        else:
            calls = _write_calls(form, [call["function"] for call in message.get("tool_calls", [])])
            content = "\n".join(filter(None, [message["content"], calls]))
            plain.append(
                {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}
            )
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = _write_calls(form, [{"name": "the function's name", "arguments": {"parameter": "value"}}])
        guide = f"You can call these functions:\n{listing}\n\nTo call one, answer in this form:\n{example}"
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{guide}"
        else:
            plain.insert(0, {"role": "system", "content": guide})
    return plain
