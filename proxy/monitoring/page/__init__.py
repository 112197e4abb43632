"""The status page: three files that are served as one, so that only `/` need be open without a key."""

import base64
import functools
import hashlib
from importlib.resources import files


@functools.cache
def status_page() -> tuple[str, dict[str, str]]:
    """Its HTML, and headers under which it can run only its own script, and reach only its own server."""
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    page = page.replace("<style></style>", f"<style>{style}</style>").replace("</script>", f"{script}</script>")
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; connect-src 'self'; "
    policy += "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return page, {"Content-Security-Policy": policy, "Cache-Control": "no-cache"}


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
