"""Changes to a client's JSON schema, before a grammar is made of it. Each works in place."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from proxy.processing.inputs import Json

_OPEN_ON_PURPOSE = {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}
_OWN_SHAPE = {"properties", "required", "items", "prefixItems", *_OPEN_ON_PURPOSE}
_NEEDS_BACKTRACKING = re.compile(r"\(\?<?[=!]|\\[1-9k]")  # look-around and back-references


def close_objects(root: Json) -> None:
    """Forbid unlisted properties in each object that lists its own. JSON Schema allows them, but nobody asks for them.

    An object that is only a part of a value's schema, as in `allOf`, stays open: the other parts may list more.
    """
    schemas = list(_reachable(root, [root]))
    parts = {id(part) for part in _reachable(root, [schema for schema in schemas if _has_several_parts(schema)])}
    for schema in schemas:
        if id(schema) not in parts and _lists_its_properties(schema) and (schema["properties"] or schema is root):
            schema["additionalProperties"] = False


def drop_backtracking_patterns(root: Json) -> None:
    """llguidance cannot follow them, and refuses the whole schema for one."""
    for schema in list(_reachable(root, [root])):
        pattern = schema.get("pattern")
        if isinstance(pattern, str) and _NEEDS_BACKTRACKING.search(pattern.replace("\\\\", "")):
            del schema["pattern"]


def outline(schema: Json) -> Json:
    """An object with the same properties, which may have any values."""
    names = schema.get("properties", {})
    required = {name for name in _as_list(schema.get("required")) if isinstance(name, str)}
    if not names:
        return {}
    return {"properties": {name: {} for name in names}, "required": [name for name in names if name in required]}


def _lists_its_properties(schema: Json) -> bool:
    properties = schema.get("properties")
    if not isinstance(properties, dict) or _OPEN_ON_PURPOSE & schema.keys():
        return False
    return all(isinstance(name, str) and name in properties for name in _as_list(schema.get("required")))


def _has_several_parts(schema: Json) -> bool:
    """Whether a value is judged by more than one schema at once."""
    if "patternProperties" in schema or ("oneOf" in schema and "discriminator" not in schema):
        return True
    parts = len(_as_list(schema.get("allOf"))) + len({"$ref", "anyOf", "oneOf"} & schema.keys())
    return parts + bool(_OWN_SHAPE & schema.keys()) > 1


def _reachable(root: Json, starts: list[Json]) -> Iterator[Json]:
    """Each schema once, with no recursion: a chain of references may be long, or a cycle."""
    seen: set[int] = set()
    waiting: list[Any] = list(starts)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += _subschemas(root, schema)


def _subschemas(root: Json, schema: Json) -> list[Any]:
    found = [schema.get("items"), schema.get("additionalProperties"), _target(root, schema.get("$ref"))]
    for keyword in ("items", "prefixItems", "allOf", "anyOf", "oneOf"):
        found += _as_list(schema.get(keyword))
    for keyword in ("properties", "patternProperties"):
        if isinstance(schema.get(keyword), dict):
            found += schema[keyword].values()
    return found


def _target(root: Json, reference: Any) -> Any:
    """What a reference such as #/$defs/Node points to, or None."""
    if not isinstance(reference, str):
        return None
    base, *steps = unquote(reference).split("/")
    target: Any = root if base == "#" else None
    for step in steps:
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
