"""Tokenizes only those words of a text that have not been seen lately.

The tokenizers library allocates many times for each word, even for one that its own cache has. That is most of what a
request with a new text costs. But a byte-level tokenizer first splits the text with a regex, and no token crosses those
splits. So a text can be cut into *words* whose ids do not depend on each other:

    the text     "Hello,  big_world<s>"
    its words    "Hello"  ","  " "  " big"  "_world"  "<s>"

Each added token is a word, as the library takes those out first. The rest is cut at three kinds of place:

1. After an ASCII letter, before any other ASCII character. A match that has a letter goes on only with letters.
2. Before a space that follows a letter, a digit or ASCII punctuation. No match has a space after one of those.
3. Before a space that an ASCII letter follows. A run of white space leaves its last character to the next match.

So each regex here splits at every cut. None looks behind, and only a run of white space looks ahead, for which the end
of a word does what the space after it would. So each splits a word as it does within the text.
"""

import re
from array import array
from collections.abc import Iterable
from typing import Any

import orjson
from tokenizers import Tokenizer, models, normalizers

_CUT = r"(?<=[A-Za-z])(?=[\0-@\[-`{-\x7f])|(?<=[\w!-~])(?= )|(?= [A-Za-z])|\Z"
_WORD = re.compile(rf" ?[A-Za-z]++(?![^\0-\x7f])|.+?(?:{_CUT})", re.S)  # the first part only saves time
_LETTERS = re.compile(" ?[A-Za-z]+")
_BYTE_LEVEL_SPACE = "\u0120"
_LLAMA_3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN_REGEX = _LLAMA_3_REGEX.replace(r"\p{N}{1,3}", r"\p{N}")
SPLIT_REGEXES = (_LLAMA_3_REGEX, _QWEN_REGEX)  # beside GPT-2's, which `ByteLevel` has built in

_MAX_WORDS = 1 << 16  # some 12 MB
# All tenants share the words, so only short ones are kept. Longer ones seldom recur anyway.
_MAX_WORD_CHARS = 24
_MAX_WORD_TOKENS = 4
# Past these, a word or a text goes to the library whole, by the call that does not hold the GIL.
_LONG_WORD_CHARS = 1 << 10
_MAX_TEXT_CHARS = 1 << 16


class _PackedIds(dict[str, bytes]):
    """Each word's ids. It is filled as it is read, and emptied when full, as the common words soon return."""

    def __init__(self, backend: Tokenizer) -> None:
        super().__init__()
        self._backend = backend
        self._model = backend.model
        self._added_spellings = set(_added_spellings(backend))

    def __missing__(self, word: str) -> bytes:
        ids = self._tokenize(word)
        packed = array("I", ids).tobytes()
        if len(word) <= _MAX_WORD_CHARS and len(ids) <= _MAX_WORD_TOKENS:
            if len(self) >= _MAX_WORDS:
                self.clear()
            self[word] = packed
        return packed

    def _tokenize(self, word: str) -> list[int]:
        if len(word) > _LONG_WORD_CHARS:
            return encode_batch(self._backend, [word])[0]
        if _LETTERS.fullmatch(word) and word not in self._added_spellings:  # no regex would split it
            return [token.id for token in self._model.tokenize(word.replace(" ", _BYTE_LEVEL_SPACE))]
        ids: list[int] = self._backend.encode(word, add_special_tokens=False).ids
        return ids


class WordCache:
    """Tokenizes texts with no BOS added. It is safe to use from several threads."""

    def __init__(self, backend: Tokenizer) -> None:
        self.is_usable = _splits_at_cuts(backend)
        self._backend = backend
        self._added_token = re.compile(f"({any_of(_added_spellings(backend) if self.is_usable else [])})")
        self._ids_by_word = _PackedIds(backend)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        if not self.is_usable or sum(map(len, texts)) > _MAX_TEXT_CHARS:
            return encode_batch(self._backend, texts)
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        packed = b"".join(map(self._ids_by_word.__getitem__, self._split(text)))
        return array("I", packed).tolist()

    def _split(self, text: str) -> list[str]:
        first, *parts = self._added_token.split(text)
        words = _WORD.findall(first)
        for added_token, after in zip(parts[::2], parts[1::2], strict=True):
            words.append(added_token)
            words += _WORD.findall(after)
        return words


def encode_batch(backend: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Only the batch call releases the GIL. The fast one leaves out the offsets."""
    return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def any_of(texts: Iterable[str]) -> str:
    """A regex that prefers the longest text, as the tokenizer does. With no texts, it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def _added_spellings(backend: Tokenizer) -> list[str]:
    return [token.content for token in backend.get_added_tokens_decoder().values()]


def _splits_at_cuts(backend: Tokenizer) -> bool:
    if not isinstance(backend.model, models.BPE) or backend.model.dropout or backend.pre_tokenizer is None:
        return False
    if not isinstance(backend.normalizer, normalizers.NFC | None):  # NFC joins no ASCII to what is before it
        return False
    if not _finds_added_tokens_as_spelt(backend):
        return False

    pre_tokenizer = orjson.loads(backend.pre_tokenizer.__getstate__())
    *steps, last = pre_tokenizer.get("pretokenizers") or [pre_tokenizer]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return False
    splits = [step for step in steps if step["type"] != "Digits"]
    return all(map(_is_known_split, splits)) and bool(splits or last["use_regex"])


def _finds_added_tokens_as_spelt(backend: Tokenizer) -> bool:
    """The library looks for the normalized ones in a second pass, over the normalized text."""
    tokens = backend.get_added_tokens_decoder().values()
    if any(token.lstrip or token.rstrip or token.single_word for token in tokens):
        return False
    normalized = [token.normalized for token in tokens]
    return not any(normalized) or (all(normalized) and backend.normalizer is None)


def _is_known_split(step: dict[str, Any]) -> bool:
    if step["type"] != "Split":
        return False
    return step["pattern"].get("Regex") in SPLIT_REGEXES and step["behavior"] == "Isolated" and not step["invert"]
