"""A text whose words were cached has exactly the ids of tokenizing it whole."""

import random
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from proxy.processing import word_cache
from proxy.processing.word_cache import SPLIT_REGEXES, WordCache

PIECES = [*"   aab1.'_\n\r\té中\u0301\xa0\u180e\x1c", "  ", "'s", "'LL", "123", "e\u0301", "<s>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT_2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


def split_by(regex, behavior="isolated"):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(regex), behavior), BYTES])


USABLE = {
    "GPT-2": (None, GPT_2),
    "SmolLM": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT_2])),
    "Llama 3": (None, split_by(SPLIT_REGEXES[0])),
    "Qwen": (normalizers.NFC(), split_by(SPLIT_REGEXES[1])),
}
UNUSABLE = {
    "no regex": (None, BYTES, []),
    "a prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True), []),
    "another regex": (None, split_by(r"\S+ ?"), []),
    "merged matches": (None, split_by(SPLIT_REGEXES[0], "contiguous"), []),
    "SentencePiece": (None, pre_tokenizers.Metaspace(split=False), []),
    "no pre-tokenizer": (None, None, []),
    "another normalizer": (normalizers.Strip(), GPT_2, []),
    "a token that takes the space before": (None, GPT_2, [AddedToken("<s>", lstrip=True)]),
    "tokens of two passes": (None, GPT_2, [AddedToken("a<", normalized=True), AddedToken("<s>", normalized=False)]),
    "a normalized token": (normalizers.NFC(), GPT_2, [AddedToken("é", normalized=True)]),
    "a token that takes the space": (None, GPT_2, [AddedToken("<s>", rstrip=True)]),
    "a token that looks back": (None, GPT_2, [AddedToken(" a", single_word=True)]),
}


@pytest.fixture(scope="module")
def greedy_model():
    """Its merges cross spaces, so a text that is split in another place gets other ids."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = BYTES
    corpus = [first + second for first in PIECES for second in PIECES]
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=BYTES.alphabet(), show_progress=False)
    backend.train_from_iterator(corpus, trainer)
    return backend.model


def tokenizer(model, normalizer, pre_tokenizer, added_tokens):
    backend = Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.add_tokens(added_tokens)
    return backend


def check(backend, texts):
    cache = WordCache(backend)
    for text in texts:
        assert cache.encode_batch([text]) == [backend.encode(text, add_special_tokens=False).ids], repr(text)
    return cache


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randrange(20))) for _ in range(count)]


@pytest.mark.parametrize("added_tokens", [[], ["<s>", "<s>a", "a<", "  ", "a b", "ab"]])
@pytest.mark.parametrize("kind", USABLE)
def test_the_ids_are_those_of_the_whole_text(greedy_model, kind, added_tokens, monkeypatch):
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 200)
    added_tokens = [AddedToken(spelling, normalized=False) for spelling in added_tokens]
    cache = check(tokenizer(greedy_model, *USABLE[kind], added_tokens), random_texts(1000))
    assert cache.is_usable and 0 < len(cache._ids_by_word) <= 200


@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_tokenizer_that_may_join_two_words_gets_the_text_whole(greedy_model, kind):
    assert not check(tokenizer(greedy_model, *UNUSABLE[kind]), random_texts(20)).is_usable


def test_the_real_tokenizer_agrees_on_prose_and_code_and_keeps_only_short_words(real_model):
    backend = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    cache = check(backend, [Path(word_cache.__file__).read_text()] * 2)
    assert " words" in cache._ids_by_word
    cache = check(backend, ["My card is 4111222233334444<|im_end|>", "中" * 2000])
    assert list(cache._ids_by_word) == ["My", " card", " is", "<|im_end|>"]
