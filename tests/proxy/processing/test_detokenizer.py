from collections import defaultdict
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from proxy.processing.detokenizer import IncrementalDetokenizer
from proxy.processing.request import OutputOptions
from proxy.processing.token_texts import TokenTexts
from proxy.processing.tokenizer import Tokenizer
from serving_core.rpc import baton_pb2 as pb
from tests.support.sentencepiece import sentencepiece_tokenizer
from tests.support.tiny import END, byte_tokenizer
from tests.support.work import characters_handled

TOKENIZER = byte_tokenizer()
ALPHABET = "abé語🙂"


def stream(tokens, stops=(), prompt=(), decode=TOKENIZER.decode, token_texts=None):
    """The text for each token up to a stop string, and then what was held back. With no table, all use the window."""
    token_texts = defaultdict(lambda: None) if token_texts is None else token_texts
    tokenizer = SimpleNamespace(decode=lambda ids, skip_special=True: decode(ids), token_texts=token_texts)
    options = OutputOptions(stop=stops, continues_prompt=bool(prompt))
    detokenizer = IncrementalDetokenizer(tokenizer, prompt, options)
    texts = []
    for token in tokens:
        texts.append(detokenizer.push(token))
        if detokenizer.stopped:
            break
    return [*texts, detokenizer.finish()]


def ids(text):
    return TOKENIZER.encode(text).ids


def test_a_character_comes_whole_with_its_last_byte():
    assert stream(ids("a語")) == ["a", "", "", "語", ""]


def test_text_held_back_for_a_stop_string_that_never_comes_is_delivered():
    assert stream(ids("abxab"), ["abc"]) == ["", "", "abx", "", "", "ab"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*ids(ALPHABET), END])))
def test_the_texts_of_any_bytes_add_up_to_their_decoding(tokens):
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
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    tokenizer.decoder = decoders.Metaspace()
    assert "".join(stream([1, 0], prompt=prompt, decode=tokenizer.decode)) == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [("漢字".encode(), [256], " one"), (b"", "🙂🙂".encode()[:-2], "🙂\ufffd\ufffd"), (b"", "🙂語".encode(), "🙂語")],
)
def test_byte_fallback(prompt, answer, expected):
    tokenizer = tokenizers.Tokenizer(
        models.WordLevel({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256}, "▁one")
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(stream(answer, prompt=list(prompt), decode=tokenizer.decode)) == expected


BYTE_TOKENS = {Tokenizer(pb.TextModel(tokenizer_json=TOKENIZER.to_str())).token_bytes(i): i for i in range(END)}
LEAD, TAIL = BYTE_TOKENS[b"\xe8"], BYTE_TOKENS[b"\x80"]


@pytest.mark.parametrize("run", [[TAIL], [LEAD], [END], ids("\ufffd"), [LEAD, END, TAIL]])
def test_a_run_of_broken_or_hidden_tokens_costs_no_more_as_it_grows(run):
    sizes = []

    def decode(tokens):
        sizes.append(len(tokens))
        return TOKENIZER.decode(tokens)

    tokens = [*run * 300, *ids("語!")]
    assert "".join(stream(tokens, decode=decode)) == TOKENIZER.decode(tokens)
    assert max(sizes) <= 32


@settings(max_examples=300)
@given(st.lists(st.sampled_from([b"\x80", b"\xe8", b"\xf0\x9f", b"\x99\x82\xf0\x9f", b"\x99", b"\x82"]), min_size=16))
def test_no_character_is_lost_where_a_long_broken_run_is_cut(tokens):
    def decode(window):
        return b"".join(window).decode(errors="replace")

    assert "".join(stream(tokens, decode=decode)) == decode(tokens)


def test_replacement_characters_that_are_spelled_in_bytes_stay_as_they_are():
    tokenizer, text = sentencepiece_tokenizer(), "red" + "\ufffd" * 20 + "語 fish"
    assert "".join(stream(tokenizer.encode(text).ids, decode=tokenizer.decode)).strip() == text


@pytest.mark.parametrize("length", range(12, 40))
def test_a_long_broken_run_under_byte_fallback_shows_each_byte_once(length):
    tokenizer = sentencepiece_tokenizer()
    tokens = [*[tokenizer.token_to_id("<0xE8>")] * length, tokenizer.token_to_id("▁fish")]
    assert "".join(stream(tokens, decode=tokenizer.decode)) == "\ufffd" * length + " fish"


def test_long_stop_strings_that_overlap_cost_no_more_than_others():
    text = ("a" * 499 + "b") * 2

    def work(stops):
        return characters_handled(lambda: stream(ids(text), stops))

    never_begun = [f"{'x' * 1000}{n}" for n in range(64)]
    overlapping = [f"{'a' * 300}{n}{'a' * 700}" for n in range(63)] + [text + "c"]
    assert work(overlapping) < work(never_begun) + 2 * 64 * len(text) ** 2
    assert "".join(stream(ids(text), overlapping)) == text


SPACES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
PIECES = ["▁", "▁▁", "▁a", "a▁b", "é", "\ufffd", "<0x20>", "<0xC3>", "<0xA9>", "<0xE8>", "<0xEF>", "<0xBF>", "<0xBD>"]
BYTE_PIECES = ["Ġ", "Ġa", "Ã", "©", "Ã©", "©a", "aÃ", "è", "ï¿½", "語"]
DECODERS = {
    "byte-level": (decoders.ByteLevel(), BYTE_PIECES),
    "metaspace": (decoders.Metaspace(), PIECES),
    "fused": (decoders.Sequence(SPACES), PIECES),
    "stripped": (decoders.Sequence([*SPACES, decoders.Strip(" ", 1, 0)]), PIECES),
}


def tokenizer_with(decoder, pieces):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, pieces[0]))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<tag>"])
    tokenizer.decoder = decoder
    return tokenizer


@pytest.mark.parametrize("name", DECODERS)
@settings(max_examples=150)
@given(st.lists(st.integers(0, len(PIECES) + 2), max_size=3), st.lists(st.integers(0, len(PIECES) + 2), min_size=6))
def test_the_table_gives_each_token_the_text_that_the_window_does(name, prompt, tokens):
    tokenizer = tokenizer_with(*DECODERS[name])
    options = {"prompt": [*prompt, 2] if prompt else (), "decode": tokenizer.decode}
    assert stream(tokens, token_texts=TokenTexts(tokenizer), **options) == stream(tokens, **options)


@pytest.mark.parametrize("name", DECODERS)
def test_ordinary_tokens_need_no_window(name):
    tokenizer, calls = tokenizer_with(*DECODERS[name]), []
    stream(
        [1, 0] * 50, token_texts=TokenTexts(tokenizer), decode=lambda ids: calls.append(ids) or tokenizer.decode(ids)
    )
    assert len(calls) < 10


@pytest.mark.parametrize(
    "decoder",
    [None, decoders.WordPiece(), decoders.BPEDecoder(), decoders.Sequence([*SPACES, decoders.Strip(" ", 0, 1)])],
)
def test_a_decoder_that_looks_at_a_tokens_neighbours_gets_no_table(decoder):
    assert TokenTexts(tokenizer_with(decoder, PIECES))[2] is None
