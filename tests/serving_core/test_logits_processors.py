import numpy as np

from serving_core.logits.grammar import Grammar, GrammarCompiler
from serving_core.logits.processors import LogitsProcessor
from serving_core.rpc import baton_pb2 as pb
from serving_core.sampling import SamplingParams
from tests.support.tiny import END, byte_tokenizer

TOKENIZER = byte_tokenizer()
GRAMMARS = GrammarCompiler(pb.TextModel(tokenizer_json=TOKENIZER.to_str(), end_token_ids=[END]), END + 1)
A, B, C = TOKENIZER.encode("abc").ids
PROMPT = [1, 2]


def processor(grammar, prompt=PROMPT, **how):
    sampling = SamplingParams(99, stop_token_ids=frozenset([END]), **how)
    return LogitsProcessor.of(sampling, prompt, Grammar(GRAMMARS.compile(grammar)))


def tokens_in(mask):
    return set(np.flatnonzero(np.unpackbits(mask, count=END + 1, bitorder="little")))


def allowed(answer, grammar, **how):
    """Token by token, and all at once as another worker would: the two must agree."""
    gradual = processor(grammar, **how)
    *_, last = [gradual.mask_after(PROMPT + answer[:length]) for length in range(len(answer) + 1)]
    resumed = processor(grammar, PROMPT + answer, num_resumed_tokens=len(answer), **how)
    assert np.array_equal(last, resumed.mask_after(PROMPT + answer))
    return tokens_in(last)


def test_a_plain_request_has_no_processor():
    assert LogitsProcessor.of(SamplingParams(9, 0.7, 5, 0.9, min_p=0.1), [1]) is None


def test_a_grammar_rules_from_the_first_token_and_over_min_tokens():
    grammar = 'start: "a" "b"? | "c"'
    assert [allowed(answer, grammar) for answer in ([], [A], [A, B])] == [{A, C}, {B, END}, {END}]
    assert [allowed(answer, grammar, min_tokens=9) for answer in ([A], [A, B])] == [{B}, {END}]


def test_a_grammar_that_has_failed_allows_nothing():
    failing = processor('start: "a"')
    assert not tokens_in(failing.mask_after([*PROMPT, B])) and failing.failure


def test_a_token_in_flight_is_consumed_once():
    ahead = processor('start: "a" "b" "c"')
    assert tokens_in(ahead.mask_after(PROMPT, in_flight=[A])) == {B}
    assert ahead.has_mask_after(1) and tokens_in(ahead.mask_after([*PROMPT, A], in_flight=[B])) == {C}


def test_drafts_do_not_change_the_processor():
    drafting = processor('start: "a" ("b" "b" | "c" "a")')
    drafting.mask_after([*PROMPT, A])
    assert tokens_in(drafting.mask_after([*PROMPT, A], drafts=[B, B])) == {END}
    assert not tokens_in(drafting.mask_after([*PROMPT, A], drafts=[A])) and not drafting.failure
    assert tokens_in(drafting.mask_after([*PROMPT, A, C])) == {A}
