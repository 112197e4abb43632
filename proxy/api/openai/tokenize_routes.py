"""/tokenize and /detokenize, as vLLM has them."""

from proxy.api.openai.parsing import parse, read_object, validate
from proxy.api.openai.protocol import Detokenize, Json, TokenizeChat, TokenizeText
from proxy.api.openai.to_request import to_chat_input
from proxy.errors import invalid_requests_as_400
from proxy.processing.chat_prompt import encode_chat
from proxy.processing.served_model import ServedModel
from serving_core.rpc.convert import capacity_of


def tokenize(raw: bytes, model: ServedModel, max_model_len: int) -> Json:
    data = read_object(raw)
    body = validate(TokenizeText, data) if data.get("messages") is None else validate(TokenizeChat, data)
    model.check_name(body.model)
    with invalid_requests_as_400({"prompt": "messages" if isinstance(body, TokenizeChat) else "prompt"}):
        add = isinstance(body, TokenizeText) if body.add_special_tokens is None else body.add_special_tokens
        if isinstance(body, TokenizeChat):
            chat = to_chat_input(body, with_tools=body.tool_choice != "none")
            tokens = encode_chat(model, chat, max_model_len, add_special_tokens=add, allow_overflow=True).ids
        else:
            tokens = model.tokenizer.encode(body.prompt, max_model_len, add_special_tokens=add, allow_overflow=True)
    names = [model.tokenizer.token_name(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(raw: bytes, model: ServedModel) -> Json:
    body = parse(Detokenize, raw)
    model.check_name(body.model)
    with invalid_requests_as_400():
        capacity_of(model.info).check_ids(body.tokens, "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens, skip_special=False)}
