"""The status page: three files that are served as one, so that only `/` need be open without a key."""

import base64
import functools
import hashlib
from importlib.resources import files


@functools.cache
def status_page() -> tuple[str, dict[str, str]]:
    """Its HTML, and headers under which it can run only its own script, and reach only its own server."""
    style = _read("page.css")
    script = _read("page.js")
    page = _read("page.html")
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("</script>", f"{script}</script>")
    policy = [
        "default-src 'none'",
        f"style-src {_policy_hash(style)}",
        f"script-src {_policy_hash(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    return page, {"Content-Security-Policy": "; ".join(policy), "Cache-Control": "no-cache"}


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _policy_hash(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
