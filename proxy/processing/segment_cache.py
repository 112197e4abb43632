"""Tokenizes only the part of a prompt that is new, such as a chat's last turn.

The tokenizers library first splits a text at its added tokens, and then tokenizes each piece by itself. So a text can
be cut at such a token, a *separator*, into *segments* whose ids do not depend on each other. With <s> as the separator:

    the text        one<s>two<s>three
    its segments    one<s>
                       <s>two<s>
                             <s>three

Neighbours share their separator, as it affects the text on both sides: it may strip white space, and SentencePiece puts
a space only before a text's very first word.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Set

from tokenizers import AddedToken, Tokenizer, normalizers

from proxy.processing.word_cache import WordCache, any_of, encode_batch
from serving_core.kv.block_hash import hash_fields

_MAX_BYTES = 32 << 20  # some six million tokens, more than eight H100s keep of an 8B model's KV
_ENTRY_BYTES = 320  # what an entry takes beside its ids
_MIN_SEGMENT_CHARS = 64  # a shorter one is not worth an entry, and goes on to the next separator


class SegmentCache:
    """Tokenizes texts, and keeps the ids of the most recently used segments. It is safe to use from several threads."""

    def __init__(self, backend: Tokenizer, tags: Set[str], max_bytes: int = _MAX_BYTES) -> None:
        """`tags` are the added tokens that stand between turns. Those that are safe to cut at become separators."""
        self.size_bytes = 0
        self._backend = backend
        self._words = WordCache(backend)
        self._max_bytes = max_bytes
        self._separator_pattern = re.compile(any_of(_separators_among(tags, backend)))
        self._ids_by_key: OrderedDict[bytes, array[int]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def encode(self, text: str, scope: str | None) -> list[int]:
        """The ids of `encode_plain`.

        Only texts of one `scope` share segments, so that the time taken does not tell another tenant's turns.
        With None, nothing is looked up or kept.
        """
        if scope is None:
            return encode_plain(self._backend, text)
        *segments, last_segment = self._cut(text)
        keys = [hash_fields(scope=scope.encode(), segment=segment.encode()) for segment in segments]
        ids_by_key = self._look_up(keys)
        missing = {key: segment for key, segment in zip(keys, segments, strict=True) if key not in ids_by_key}

        # The last segment is not kept: the next turn will have made it longer.
        *missing_ids, last_ids = self._words.encode_batch([*missing.values(), last_segment])
        for key, segment_ids in zip(missing, missing_ids, strict=True):
            ids_by_key[key] = array("I", segment_ids[:-1])  # the next segment has the separator's id
            self._store(key, ids_by_key[key])

        ids = array("I")
        for key in keys:
            ids += ids_by_key[key]
        return ids.tolist() + last_ids

    def _cut(self, text: str) -> list[str]:
        segments = []
        start = 0
        while separator := self._separator_pattern.search(text, start + _MIN_SEGMENT_CHARS):
            segments.append(text[start : separator.end()])
            start = separator.start()
        return [*segments, text[start:]]

    def _look_up(self, keys: Iterable[bytes]) -> "dict[bytes, array[int]]":
        with self._lock:
            found = {key: self._ids_by_key[key] for key in keys if key in self._ids_by_key}
            for key in found:
                self._ids_by_key.move_to_end(key)
        return found

    def _store(self, key: bytes, ids: "array[int]") -> None:
        with self._lock:
            if key in self._ids_by_key:  # another thread has tokenized it meanwhile
                return
            self._ids_by_key[key] = ids
            self.size_bytes += _size_bytes(ids)
            while self.size_bytes > self._max_bytes:
                _, evicted = self._ids_by_key.popitem(last=False)
                self.size_bytes -= _size_bytes(evicted)


def encode_plain(backend: Tokenizer, text: str) -> list[int]:
    """Tokenize with no BOS added."""
    return encode_batch(backend, [text])[0]


def _size_bytes(ids: "array[int]") -> int:
    return _ENTRY_BYTES + len(ids) * ids.itemsize


def _separators_among(tags: Set[str], backend: Tokenizer) -> frozenset[str]:
    """The tags at which the tokenizer splits wherever they stand."""
    added_tokens = backend.get_added_tokens_decoder().values()
    spellings = {token.content for token in added_tokens}
    candidates = [token.content for token in added_tokens if token.content in tags and _ignores_context(token, backend)]
    return frozenset(candidates) - _overlapping(candidates, spellings)


def _ignores_context(token: AddedToken, backend: Tokenizer) -> bool:
    """Whether the text beside the token cannot keep the tokenizer from finding it."""
    normalizer = backend.normalizer
    keeps_text = normalizer is None or (isinstance(normalizer, normalizers.Sequence) and len(normalizer) == 0)
    is_found_as_spelt = keeps_text or not token.normalized
    may_be_stripped = token.content != token.content.strip()  # by a neighbour that takes the white space beside it
    return is_found_as_spelt and not may_be_stripped and not token.single_word


def _overlapping(tags: Iterable[str], spellings: Set[str]) -> set[str]:
    """The tags that could share characters with an added token in some text, as `ab` could with `bc` or `abc`."""
    heads = {spelling[:cut] for spelling in spellings for cut in range(1, len(spelling))}
    tails = {spelling[cut:] for spelling in spellings for cut in range(1, len(spelling))}
    overlapping = set()
    for tag in tags:
        is_nested = any(tag in other or other in tag for other in spellings - {tag})
        is_crossed = any(tag[:cut] in tails or tag[cut:] in heads for cut in range(1, len(tag)))
        if is_nested or is_crossed:
            overlapping.add(tag)
    return overlapping
