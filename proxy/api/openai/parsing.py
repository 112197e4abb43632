"""From a body's bytes to one of the schemas, or to a 400 that names the field."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from proxy import limits
from proxy.api.openai.protocol import Generation, TokenizeChat
from proxy.api.openai.unsupported import refuse_unsupported
from proxy.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)

_SURROGATE = re.compile("[\ud800-\udfff]")
_OLD_NAMES = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}  # now in structured_outputs


def parse(kind: type[Body], raw: bytes) -> Body:
    return validate(kind, read_object(raw))


def read_object(raw: bytes) -> dict[str, Any]:
    raw = raw.removeprefix(codecs.BOM_UTF8)
    try:
        data = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        raise _locate_fault(raw) or ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The body must be a JSON object.")
    _check_nesting(data)
    return data


def validate(kind: type[Body], data: dict[str, Any]) -> Body:
    if kind is TokenizeChat:
        refuse_unsupported({name: data.get(name) for name in ("chat_template", "documents")}, ())
    if issubclass(kind, Generation):
        refuse_unsupported(data, kind.model_fields)
        if old := {new: data[name] for name, new in _OLD_NAMES.items() if data.get(name) is not None}:
            if data.get("structured_outputs") is not None:
                raise ApiError(400, "Give structured_outputs or a guided_ field, not both.", "structured_outputs")
            data = data | {"structured_outputs": old}
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(str(step)[:64] for step in first["loc"] if step != "[key]")
        raise ApiError(
            400, f"{param or 'The body'}: {first['msg'].removeprefix('Value error, ')}.", param or None
        ) from None


def _check_nesting(data: dict[str, Any]) -> None:
    for name, value in data.items():
        if limits.too_deep(value):
            param = _shown(name)
            raise ApiError(400, f"{param}: nested more than {limits.NESTING} deep, which is the limit.", param)


def _locate_fault(raw: bytes) -> ApiError | None:
    """Python's own parser takes what JSON forbids, and so can show where it is."""
    try:
        data = json.loads(raw.decode(errors="surrogateescape"))
        for param, value in _leaves(data, "") if isinstance(data, dict) else ():
            if isinstance(value, float) and not math.isfinite(value):
                return ApiError(400, f"{param}: {value} is not a JSON number.", param)
            if isinstance(value, str) and _SURROGATE.search(value):
                return ApiError(400, f"{param}: JSON text cannot have invalid UTF-8 or a lone surrogate.", param)
    except RecursionError:
        return ApiError(400, f"The body's JSON is nested more than {limits.NESTING} deep, which is the limit.")
    except ValueError:
        pass
    return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if type(item) is not int or type(key) is str:
            inner = f"{path}.{_shown(str(key))}".removeprefix(".")
            yield inner, key
            yield from _leaves(item, inner)


def _shown(name: str) -> str:
    return _SURROGATE.sub("\ufffd", name[:64])
