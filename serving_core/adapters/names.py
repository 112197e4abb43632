"""What an adapter may be called."""

import re

from serving_core.errors import InvalidAdapter

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+:/@-]{0,127}")


def check_adapter_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidAdapter(f"The name is {name[:200]!r}. Give up to 128 letters, digits and any of ._+:/@-")
