"""From a conversation to a prompt's text, in Jinja's sandbox."""

import json
import re
from collections.abc import Sequence
from typing import Any

from proxy.schema import Conversation, Json, Message, Tool
from proxy.tool_calls import HERMES, ToolFormat, format_of
from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb

# Arguments of the renderer's own. As variables, they would let a client swap the template or its input.
_RESERVED = {
    *("chat_template", "conversations", "messages", "tools", "documents", "self"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


class ChatTemplate:
    def __init__(self, model: pb.TextModel, override: str | None = None, tool_format: ToolFormat | None = None) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # a second to import

        self._render, self._special_tokens = render_jinja_template, dict(model.special_tokens)
        self._plain = override or model.chat_template
        self._with_tools = override or model.tool_template or model.chat_template
        self._knows_tools = bool(re.search(r"\btools\b", self._with_tools))
        self.tool_format = tool_format or (format_of(self._with_tools) if self._knows_tools else HERMES)

    def render(self, chat: Conversation, tools: Sequence[Tool]) -> str:
        uses_tools = bool(tools) or any(message.tool_calls or message.role == "tool" for message in chat.messages)
        if not (template := self._with_tools if uses_tools else self._plain):
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or start Baton with --chat-template.", "messages"
            )
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequest(
                "add_generation_prompt cannot go with continue_final_message.", "add_generation_prompt"
            )
        variables = self._special_tokens | self._variables(chat, template)
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        messages = [_as_json(message, has_developer="developer" in template) for message in chat.messages]
        if uses_tools and not self._knows_tools:
            messages, described = _spell_out_tools(messages, described, self.tool_format or HERMES), []
        try:
            rendered, _ = self._render(
                [messages],
                tools=described or None,
                chat_template=template,
                add_generation_prompt=not chat.continue_final_message and chat.add_generation_prompt is not False,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything at messages that it dislikes
            reason = str(error).partition("\n")[0][:300]
            raise InvalidRequest(f"The model's chat template refused these messages: {reason}", "messages") from None
        return str(rendered[0])

    def _variables(self, chat: Conversation, template: str) -> Json:
        if reserved := sorted(_RESERVED & chat.chat_template_kwargs.keys()):
            raise InvalidRequest(f"chat_template_kwargs cannot set {reserved[0]}.", "chat_template_kwargs")
        if chat.reasoning_effort is None:
            return chat.chat_template_kwargs
        if "reasoning_effort" in template:
            return {"reasoning_effort": chat.reasoning_effort} | chat.chat_template_kwargs
        if "enable_thinking" in template:
            return {"enable_thinking": chat.reasoning_effort != "none"} | chat.chat_template_kwargs
        raise InvalidRequest("This model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")


def _as_json(message: Message, *, has_developer: bool) -> Json:
    fields: dict[str, Any] = message.model_dump(
        exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"}
    )
    role = "system" if message.role == "developer" and not has_developer else message.role
    return fields | {"role": role, "content": message.content or ""}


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
            calls = [form.write(**call["function"]) for call in message.get("tool_calls", [])]
            content = "\n".join(filter(None, [message["content"], *calls]))
            plain.append(
                {name: value for name, value in message.items() if name != "tool_calls"} | {"content": content}
            )
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = form.write("the function's name", {"parameter": "value"})
        guide = f"You can call these functions:\n{listing}\n\nTo call one, answer in this form:\n{example}"
        if plain[0]["role"] == "system":
            plain[0]["content"] += f"\n\n{guide}"
        else:
            plain.insert(0, {"role": "system", "content": guide})
    return plain
