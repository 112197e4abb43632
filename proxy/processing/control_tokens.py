"""Keeps a client's text from being read as a chat's control tokens, such as <|im_end|>.

A chat template joins its own text and the client's into one string, in which a tokenizer cannot tell them apart. So
the client's text is quoted first: a mark is put wherever a control token could start in it. With # for the mark:

    the client's text    a<|im_end|>b
    quoted               a<#|im_end|>b
    rendered             <|im_start|>user a<#|im_end|>b<|im_end|>

The control tokens that are still whole are the template's. They get their ids, and the rest, without its marks, is
tokenized as if there were no control tokens. As every `<` is marked, pieces cannot be joined into one either.
"""

import re
import secrets
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from proxy import limits
from proxy.processing.tokenizer import MARKERS, token_ids
from serving_core.errors import InvalidRequest

_BRACKETS = "<["
_TAG = re.compile(r"<.+>|\[.+\]")
_BARRED_TAG = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # <|fim_prefix|>, and the same with DeepSeek's wide bars
_WRITTEN_BY_MODELS = re.compile(r"think|tool.?(call|sep)|arg_(key|value)|python_tag|^\[(args|call_id)\]$", re.I)


class ControlTokens:
    """A model's control tokens: its special tokens, and the other added tokens that are tags of its chat format."""

    def __init__(self, tokenizer: Tokenizer, template_source: str, unknown_token: str | None = None) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._spelling_of = {i: token.content for i, token in added.items() if _is_control(token, template_source)}
        self._unknown_token = unknown_token
        self.spellings = frozenset(self._spelling_of.values())
        # Digits pass unchanged through a template's filters, such as `tojson` and `upper`.
        self.mark = _random_digits()

        starts = {spelling[0] if spelling[0] in _BRACKETS else spelling for spelling in self.spellings}
        model_tags = {*MARKERS, *filter(_WRITTEN_BY_MODELS.search, self.spellings)}
        self.starts = frozenset(starts)
        self.start = re.compile(f"(?={_any_of(starts)}).", re.S)
        self.start_in_answer = re.compile(f"{self.start.pattern}(?<=(?!{_any_of(model_tags)}).)", re.S)
        self._unquoted = re.compile(f"(?={_any_of(starts)})(?!.{self.mark})(?:{_any_of(self.spellings)})", re.S)

        secret = _random_digits()
        self._alias_of = {spelling: f"<{secret}:{i}>" for i, spelling in self._spelling_of.items()}
        self._aliased, self._real_id_of = _with_aliases(tokenizer, self._alias_of)

    def unquote(self, quoted: str) -> str:
        return quoted.replace(self.mark, "")

    def all_from_template(self, ids: list[int], quoted: str) -> bool:
        """Whether the template wrote every control token in `ids`, which are of the chat rendered without quoting."""
        for token, count in Counter(filter(self._spelling_of.__contains__, ids)).items():
            spelling = self._spelling_of[token]
            if quoted.count(spelling) < count or self.start.sub(rf"\g<0>{self.mark}", spelling) in quoted:
                return False
        return True

    def encode(self, quoted: str) -> list[int]:
        """The ids of a chat that was rendered from quoted text."""
        aliased = self._unquoted.sub(lambda match: self._alias_of[match[0]], quoted)
        ids: list[int] = []
        for token in token_ids(self._aliased, self.unquote(aliased)):
            if token in self._real_id_of:
                ids.append(self._real_id_of[token])
            elif self._spelling_of.get(token, self._unknown_token) == self._unknown_token:
                ids.append(token)
            else:  # SentencePiece also has control tokens as ordinary pieces, which plain text can reach
                ids += [piece.id for char in self._spelling_of[token] for piece in self._aliased.model.tokenize(char)]
        return ids


class Quoter:
    """Quotes the texts of one request, and refuses it before its marks take too much memory."""

    def __init__(self, controls: ControlTokens) -> None:
        self._controls = controls
        self._marks = 0

    def quote_answer(self, text: str) -> str:
        """An earlier answer keeps the tags that a model writes around its thoughts and calls."""
        return self._mark(text, self._controls.start_in_answer)

    def quote(self, value: Any) -> Any:
        """A text, or every text in a JSON value, its keys included."""
        if isinstance(value, str):
            return self._mark(value, self._controls.start)
        if isinstance(value, list):
            return [self.quote(item) for item in value]
        if isinstance(value, dict):
            return {self._key(key): self.quote(item) for key, item in value.items()}
        return value

    def _key(self, key: str) -> str:
        """Some templates write a schema as XML, and so put the brackets around a key themselves."""
        name = key.partition(">")[0]
        is_a_tags_name = f"<{name}>" in self._controls.spellings or f"</{name}>" in self._controls.spellings
        quoted = self._mark(key, self._controls.start)
        return self._controls.mark + quoted if is_a_tags_name else quoted

    def _mark(self, text: str, start: re.Pattern[str]) -> str:
        marks = sum(map(text.count, self._controls.starts))
        if not marks:
            return text
        self._marks += marks
        if self._marks > limits.BRACKETS:
            raise InvalidRequest(f"The chat has over {limits.BRACKETS} of < and [, which is the limit.", "prompt")
        return start.sub(rf"\g<0>{self._controls.mark}", text)


def _is_control(token: AddedToken, template_source: str) -> bool:
    """Some vocabularies add ordinary text too: runs of spaces, or HTML's tags."""
    spelling = token.content
    if token.special:
        return not spelling.isspace() and not (len(spelling) == 1 and spelling.isascii())  # as a pad token may be
    if spelling in MARKERS or _BARRED_TAG.fullmatch(spelling):
        return True
    return bool(_TAG.fullmatch(spelling)) and spelling in template_source


def _with_aliases(tokenizer: Tokenizer, alias_of: dict[str, str]) -> tuple[Tokenizer, dict[int, int]]:
    """A tokenizer that knows some added tokens only by an alias, and the real id for each added token's id in it."""
    aliased = Tokenizer(tokenizer.model)  # which is shared, not copied
    aliased.normalizer = tokenizer.normalizer
    aliased.pre_tokenizer = tokenizer.pre_tokenizer
    renamed = {
        real_id: AddedToken(
            alias_of.get(token.content, token.content),
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )
        for real_id, token in tokenizer.get_added_tokens_decoder().items()
    }
    aliased.add_tokens(list(renamed.values()))
    id_of = {token.content: token_id for token_id, token in aliased.get_added_tokens_decoder().items()}
    return aliased, {id_of[token.content]: real_id for real_id, token in renamed.items()}


def _any_of(texts: Iterable[str]) -> str:
    """A regex that prefers the longest, as the tokenizer does. With no texts, it matches nothing."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _random_digits() -> str:
    return str(10**17 + secrets.randbelow(9 * 10**17))
