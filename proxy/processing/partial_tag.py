"""Finds a tag that a streamed text has begun but not finished, for the reasoning and tool parsers."""


def partial_tag_start(text: str, tag: str) -> int:
    """Where the longest ending of `text` that begins `tag` starts, or `len(text)`. It is meant for short tags."""
    start = text.find(tag[0], max(0, len(text) - len(tag) + 1))
    while start >= 0 and not tag.startswith(text[start:]):
        start = text.find(tag[0], start + 1)
    return len(text) if start < 0 else start
