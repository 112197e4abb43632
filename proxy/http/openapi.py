"""The OpenAPI description. The routes parse their own bodies, off the event loop, so FastAPI cannot write it."""

import re
from importlib import metadata
from itertools import product

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from proxy.api.openai.protocol import Chat, Completion, Detokenize, Json, RoleChange, TokenizeChat, TokenizeText

_POSTS: dict[str, list[type[BaseModel]]] = {
    "/v1/completions": [Completion],
    "/v1/chat/completions": [Chat],
    "/tokenize": [TokenizeText, TokenizeChat],
    "/detokenize": [Detokenize],
    "/cluster/workers/{id}/role": [RoleChange],
}
_GETS = ("/v1/models", "/v1/models/{name}", "/health", "/live", "/cluster", "/cluster/activity", "/metrics")
_RESPONSES = {"200": {"description": "See docs/api.md"}, "default": {"description": "An error, in OpenAI's shape"}}


def describe_api() -> Json:
    kinds = [kind for bodies in _POSTS.values() for kind in bodies]
    refs, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {path: {"get": {"responses": _RESPONSES}} for path in _GETS}
    paths["/cluster/workers/{id}/drain"] = {"post": {"responses": _RESPONSES}}
    for path, bodies in _POSTS.items():
        content = {"application/json": {"schema": {"anyOf": [refs[kind, "validation"] for kind in bodies]}}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, "responses": _RESPONSES}}
    for path, methods in paths.items():
        for name, operation in product(re.findall(r"{(\w+)}", path), methods.values()):
            operation["parameters"] = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]
    version = next((found.version for found in metadata.distributions(name="baton-serve")), "unknown")
    info = {"title": "Baton", "version": version}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas["$defs"]}}
