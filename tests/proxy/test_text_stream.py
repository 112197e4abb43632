import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from proxy.text_stream import TextStream
from tests.support.tiny import END, byte_tokenizer

TOKENIZER = byte_tokenizer()
ALPHABET = "abé語🙂"


def stream(tokens, stops=(), prompt=(), decode=TOKENIZER.decode):
    text, pieces = TextStream(decode, prompt, stops), []
    for token in tokens:
        pieces.append(text.push(token))
        if text.stopped:
            break
    return [*pieces, text.finish()]


def ids(text):
    return TOKENIZER.encode(text).ids


def test_a_character_comes_whole_with_its_last_byte():
    assert stream(ids("a語")) == ["a", "", "", "語", ""]


def test_text_held_back_in_vain_is_delivered():
    assert stream(ids("abxab"), ["abc"]) == ["", "", "abx", "", "", "ab"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*ids(ALPHABET), END])))
def test_the_pieces_of_any_bytes_add_up_to_their_decoding(tokens):
    assert "".join(stream(tokens, prompt=ids("x"))) == TOKENIZER.decode(tokens)


@settings(max_examples=300)
@given(st.text(ALPHABET), st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_first_stop_string(text, stops):
    cuts = (
        end - max(map(len, found))
        for end in range(len(text) + 1)
        if (found := [s for s in stops if text[:end].endswith(s)])
    )
    assert "".join(stream(ids(text), stops)) == text[: next(cuts, None)]


def test_a_stop_string_is_not_looked_for_in_the_prompt():
    assert "".join(stream(ids("bc"), ["ab"], prompt=ids("a"))) == "bc"


@pytest.mark.parametrize(("prompt", "expected"), [([0], " two one"), ([], "two one")])
def test_a_leading_space_survives_a_sentencepiece_decoder(prompt, expected):
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(stream([1, 0], prompt=prompt, decode=tokenizer.decode)) == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [("漢字".encode(), [256], " one"), (b"", "🙂🙂".encode()[:-2], "🙂\ufffd\ufffd"), (b"", "🙂語".encode(), "🙂語")],
)
def test_byte_fallback(prompt, answer, expected):
    tokenizer = Tokenizer(models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256}, "▁one"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(stream(answer, prompt=list(prompt), decode=tokenizer.decode)) == expected
