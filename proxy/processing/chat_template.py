"""Renders a conversation with the model's chat template, in Jinja's sandbox."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from proxy.processing import chat_history
from proxy.processing.inputs import ChatInput, Json, ToolDefinition
from proxy.processing.reasoning_parser import detect_reasoning_format
from proxy.processing.tool_parser import HERMES, ToolFormat, detect_tool_format
from proxy.processing.tools_as_text import write_tools_as_text
from serving_core.errors import InvalidRequest
from serving_core.rpc import baton_pb2 as pb

# The renderer's own arguments. As variables, they would let a client swap the template or its input.
_RESERVED_VARIABLES = {
    "add_generation_prompt",
    "chat_template",
    "continue_final_message",
    "conversations",
    "documents",
    "messages",
    "return_assistant_tokens_mask",
    "self",
    "tools",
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
    """A model's chat template, and what it shows of how the model writes tool calls and reasoning.

    Some models have a second template for conversations with tools.
    """

    def __init__(self, model: pb.TextModel, override: str | None = None, tool_format: ToolFormat | None = None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # it takes a second to import

        self._render_jinja = render_jinja_template
        self._special_tokens = dict(model.special_tokens)
        self._default_source = override or model.chat_template
        self._tool_source = override or model.tool_template or model.chat_template
        self._takes_tools = bool(re.search(r"\btools\b", self._tool_source))

        self.source = f"{self._default_source}\n{self._tool_source}"
        self.tool_format = tool_format or self._detect_tool_format()
        self.reasoning_format = detect_reasoning_format(self.source)
        self._history_fixes = {
            source: chat_history.fixes_for(functools.partial(self._accepts, source))
            for source in {self._default_source, self._tool_source}
        }

    def input_of(self, chat: ChatInput) -> TemplateInput:
        """Choose the template for a chat, and give the chat the form that it takes."""
        uses_tools = bool(chat.tools) or _has_tool_use(chat.messages)
        source = self._tool_source if uses_tools else self._default_source
        if not source:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start Baton with --chat-template.", "messages"
            )
        messages = list(chat.messages)
        if "developer" not in source:
            messages = [_developer_as_system(message) for message in messages]
        return TemplateInput(
            source,
            messages,
            tools=[_template_tool(tool) for tool in chat.tools],
            variables=_template_variables(chat, source),
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def render(self, chat: TemplateInput) -> str:
        """The prompt's text. The history is reshaped only if the template refuses it as it is."""
        if not self._takes_tools and (chat.tools or _has_tool_use(chat.messages)):
            messages = write_tools_as_text(chat.messages, chat.tools, self.tool_format or HERMES)
            chat = replace(chat, messages=messages, tools=[])
        try:
            return self._render_as_is(chat)
        except InvalidRequest:
            messages = chat.messages
            for fix in self._history_fixes[chat.source]:
                messages = fix(messages)
            if messages == chat.messages:
                raise
        return self._render_as_is(replace(chat, messages=messages))

    def _render_as_is(self, chat: TemplateInput) -> str:
        try:
            rendered, _ = self._render_jinja(
                [chat.messages],
                tools=chat.tools or None,
                chat_template=chat.source,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **(self._special_tokens | chat.variables),
            )
        except Exception as error:  # a template is a program, and may raise anything at messages that it dislikes
            reason = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"The model's chat template refused these messages: {reason}", "messages") from None
        return str(rendered[0])

    def _accepts(self, source: str, messages: list[Json]) -> bool:
        with_tools = self._takes_tools and source == self._tool_source
        try:
            self._render_as_is(TemplateInput(source, messages, [_SAMPLE_TOOL] if with_tools else []))
        except InvalidRequest:
            return False
        return True

    def _detect_tool_format(self) -> ToolFormat | None:
        """A template with no place for tools gets them as text, in Hermes' format."""
        return detect_tool_format(self._tool_source) if self._takes_tools else HERMES


def _template_variables(chat: ChatInput, source: str) -> Json:
    variables = chat.template_variables
    reserved = _RESERVED_VARIABLES & variables.keys()
    if reserved:
        raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    if chat.reasoning_effort is None:
        return variables
    if "reasoning_effort" in source:
        return {"reasoning_effort": chat.reasoning_effort} | variables
    if "enable_thinking" in source:
        return {"enable_thinking": chat.reasoning_effort != "none"} | variables
    if chat.reasoning_effort == "none":
        return variables
    raise InvalidRequest("This model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")


def _template_tool(tool: ToolDefinition) -> Json:
    """A tool in the form that transformers' chat templates take."""
    function: Json = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters is not None:
        function["parameters"] = tool.parameters
    return {"type": "function", "function": function}


def _developer_as_system(message: Json) -> Json:
    return message | {"role": "system"} if message["role"] == "developer" else message


def _has_tool_use(messages: Sequence[Json]) -> bool:
    return any(map(chat_history.is_tool_use, messages))
