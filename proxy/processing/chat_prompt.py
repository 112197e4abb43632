"""Turns a conversation into its prompt's tokens, in which only the chat template makes control tokens."""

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
    cache_scope: str | None = None,
) -> ChatPrompt:
    """Render and tokenize a chat. The ids are exactly transformers', unless the client's text makes a control token.

    The chat is rendered as it is, and again with the client's text quoted (see control_tokens.py). The first gives the
    ids if the second shows that all their control tokens are the template's. The unquoted chat goes first, so
    that one that is too long is refused before the work of quoting it.
    """
    tokenizer = model.tokenizer
    control_tokens = model.control_tokens
    plain_input = model.template.input_of(chat)
    try:
        plain = model.template.render(plain_input)
    except InvalidRequest:  # perhaps only for a control token in the client's text, which quoting takes away
        plain = None
    ids = None
    if plain is not None:
        ids = tokenizer.encode(
            plain, max_tokens, add_special_tokens=False, allow_overflow=allow_overflow, cache_scope=cache_scope
        )

    quoted_input = _quote(plain_input, Quoter(control_tokens))
    quoted = plain
    if quoted is None or quoted_input != plain_input:
        quoted = _render_quoted(model, quoted_input)
    if ids is None or not control_tokens.all_from_template(ids, quoted):
        with tokenizer.limit_cost(control_tokens.unquote(quoted), max_tokens, allow_overflow=allow_overflow):
            ids = control_tokens.encode(quoted, cache_scope)

    if add_special_tokens:
        ids = tokenizer.with_special_tokens(ids)
    return ChatPrompt(ids, quoted)


def _render_quoted(model: ServedModel, quoted_input: TemplateInput) -> str:
    try:
        return model.template.render(quoted_input)
    except InvalidRequest as error:  # the template's message may repeat the client's text
        raise InvalidRequest(model.control_tokens.unquote(str(error)), error.param) from None


def _quote(plain: TemplateInput, quoter: Quoter) -> TemplateInput:
    return replace(
        plain,
        messages=[_quote_message(message, quoter) for message in plain.messages],
        tools=[tool | {"function": _quote_values(tool["function"], quoter)} for tool in plain.tools],
        variables=_quote_values(plain.variables, quoter),
    )


def _quote_message(message: Json, quoter: Quoter) -> Json:
    quoted = {}
    for name, value in message.items():
        if name == "role":
            quoted[name] = value
        elif name == "tool_calls":
            quoted[name] = [_quote_tool_call(call, quoter) for call in value]
        elif name in ("content", "reasoning_content") and message["role"] == "assistant":
            quoted[name] = quoter.quote_answer(value)
        else:
            quoted[name] = quoter.quote(value)
    return quoted


def _quote_tool_call(call: Json, quoter: Quoter) -> Json:
    quoted = {}
    for name, value in call.items():
        quoted[name] = _quote_values(value, quoter) if name == "function" else quoter.quote(value)
    return quoted


def _quote_values(fields: Json, quoter: Quoter) -> Json:
    """The names stay as they are, because the template looks values up by them."""
    return {name: quoter.quote(value) for name, value in fields.items()}
