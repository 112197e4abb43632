"""Reads and checks the template that --chat-template gives."""

import json
from pathlib import Path

import jinja2
import webencodings

from serving_core.errors import SetupError


def read_template(source: str) -> str:
    """`source` is a file's name, or the template itself."""
    is_template = "{{" in source or "{%" in source
    text = source if is_template else _read_file(source)
    template = _unwrap_json(text)
    if "messages" not in template:
        raise SetupError("--chat-template does not use `messages`, so it is not a chat template.")
    _check_syntax(template)
    return template


def _read_file(name: str) -> str:
    try:
        text, _ = webencodings.decode(Path(name).expanduser().read_bytes(), "utf-8", errors="strict")
        return text
    except OSError as error:
        raise SetupError(f"Cannot read --chat-template {name!r}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"--chat-template {name!r} is not UTF-8 text. Save it as UTF-8.") from None


def _unwrap_json(text: str) -> str:
    """The template within a tokenizer_config.json or a chat_template.json. Other text is returned as it is."""
    try:
        config = json.loads(text)
    except ValueError:
        return text
    if not isinstance(config, dict):
        return text
    template = config.get("chat_template")
    if not isinstance(template, str):
        raise SetupError("--chat-template is JSON, with no chat_template text in it. Give the Jinja itself.")
    return template


def _check_syntax(template: str) -> None:
    # transformers' `generation` tag only marks text, so for the syntax any block will do in its place.
    for tag, stand_in in (("endgeneration", "endwith"), ("% generation", "% with"), ("%- generation", "%- with")):
        template = template.replace(tag, stand_in)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"--chat-template has an error on line {error.lineno}: {error.message}") from None
