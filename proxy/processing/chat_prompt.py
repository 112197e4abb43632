"""From a conversation to its prompt's tokens, for chat completions and /tokenize."""

from dataclasses import dataclass, replace

from proxy.processing.chat_template import TemplateInput
from proxy.processing.control_tokens import Quoter
from proxy.processing.inputs import ChatInput, Json
from proxy.processing.served_model import ServedModel
from serving_core.errors import InvalidRequest


@dataclass(frozen=True)
class ChatPrompt:
    """A conversation as the model reads it."""

    ids: list[int]
    quoted: str  # its text, in which only the template's tags and a model's own are whole


def encode_chat(
    model: ServedModel,
    chat: ChatInput,
    max_tokens: int,
    *,
    add_special_tokens: bool,
    allow_overflow: bool,
) -> ChatPrompt:
    """The ids are exactly transformers', unless the client's text would make a control token among them."""
    tokenizer, controls = model.tokenizer, model.control_tokens
    given = model.template.input_of(chat)
    plain = model.template.render(given)
    ids = tokenizer.encode(plain, max_tokens, add_special_tokens=False, allow_overflow=allow_overflow)

    quoted_input = _quote(given, Quoter(controls))
    try:
        quoted = plain if quoted_input == given else model.template.render(quoted_input)
    except InvalidRequest as error:
        raise InvalidRequest(controls.unquote(str(error)), error.param) from None
    if not controls.are_the_templates(ids, quoted):
        with tokenizer.admitted(controls.unquote(quoted), max_tokens, allow_overflow=allow_overflow):
            ids = controls.encode(quoted)
    return ChatPrompt(tokenizer.with_special_tokens(ids) if add_special_tokens else ids, quoted)


def _quote(given: TemplateInput, quoter: Quoter) -> TemplateInput:
    return replace(
        given,
        messages=[_quote_message(message, quoter) for message in given.messages],
        tools=[tool | {"function": _quote_fields(tool["function"], quoter)} for tool in given.tools],
        variables=_quote_fields(given.variables, quoter),
    )


def _quote_message(message: Json, quoter: Quoter) -> Json:
    quoted = {}
    for name, value in message.items():
        if name == "role":
            quoted[name] = value
        elif name == "tool_calls":
            quoted[name] = [_quote_call(call, quoter) for call in value]
        elif name in ("content", "reasoning_content") and message["role"] == "assistant":
            quoted[name] = quoter.answer(value)
        else:
            quoted[name] = quoter.json(value)
    return quoted


def _quote_call(call: Json, quoter: Quoter) -> Json:
    return {
        name: _quote_fields(value, quoter) if name == "function" else quoter.json(value) for name, value in call.items()
    }


def _quote_fields(fields: Json, quoter: Quoter) -> Json:
    """The names stay as they are: the template looks values up by them."""
    return {name: quoter.json(value) for name, value in fields.items()}
