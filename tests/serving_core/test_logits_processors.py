import math

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from model_engine.sampling.sampler import apply_logits_update
from serving_core.logits.grammar import Grammar, GrammarCompiler
from serving_core.logits.processors import LogitsProcessor
from serving_core.rpc import baton_pb2 as pb
from serving_core.sampling import SamplingParams
from tests.support.tiny import END, byte_tokenizer

TOKENIZER = byte_tokenizer()
GRAMMARS = GrammarCompiler(pb.TextModel(tokenizer_json=TOKENIZER.to_str(), end_token_ids=[END]), END + 1)
LOGITS = np.random.default_rng(0).normal(0, 2, END + 1).astype(np.float32)
A, B, C = TOKENIZER.encode("abc").ids


def processed(answer, prompt=(1, 2), grammar=None, **how):
    """Token by token, and all at once as another worker would: the two must agree."""
    start = grammar and Grammar(GRAMMARS.compile(grammar))
    gradual = LogitsProcessor.of(SamplingParams(99, stop_token_ids=frozenset([END]), **how), prompt, start)
    *_, last = [apply_logits_update(LOGITS, gradual.update_after(answer[:length])) for length in range(len(answer) + 1)]
    assert np.array_equal(last, apply_logits_update(LOGITS, gradual.for_child().update_after(answer)))
    return last


def allowed(*arguments, **options):
    return set(np.flatnonzero(np.isfinite(processed(*arguments, **options))))


def test_a_plain_request_has_no_processor():
    assert LogitsProcessor.of(SamplingParams(9, 0.7, 5, 0.9, min_p=0.1), [1]) is None


def test_the_repetition_penalty_is_transformers():
    expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([[1, 2, 2, 4, 5, 5]]), torch.tensor(LOGITS)[None])
    assert processed([2, 4, 5, 5], repetition_penalty=1.3) == pytest.approx(expected[0].numpy())


def test_presence_and_frequency_count_only_the_answer_and_add_to_the_bias():
    change = processed([5, 7, 5], presence_penalty=0.5, frequency_penalty=-2, logit_bias=((5, 10), (9, -3))) - LOGITS
    assert {i: round(float(change[i]), 3) for i in np.flatnonzero(change)} == {5: 13.5, 7: 1.5, 9: -3}


def test_min_tokens_bans_the_end_until_reached():
    assert processed([5], min_tokens=2, logit_bias=((END, 100),))[END] == -math.inf
    assert END in allowed([5, 5], min_tokens=2)


def test_a_grammar_rules_from_the_first_token_and_over_min_tokens():
    grammar = 'start: "a" "b"? | "c"'
    assert [allowed(answer, grammar=grammar) for answer in ([], [A], [A, B])] == [{A, C}, {B, END}, {END}]
    assert [allowed(answer, grammar=grammar, min_tokens=9) for answer in ([A], [A, B])] == [{B}, {END}]


def test_a_grammar_that_has_failed_allows_nothing():
    logits_processor = LogitsProcessor.of(SamplingParams(9), [1], Grammar(GRAMMARS.compile('start: "a"')))
    assert (
        not np.isfinite(apply_logits_update(LOGITS, logits_processor.update_after([B]))).any()
        and logits_processor.failure
    )


def test_drafts_do_not_change_the_processor():
    how = SamplingParams(9, frequency_penalty=1, repetition_penalty=2)
    logits_processor = LogitsProcessor.of(how, [1], Grammar(GRAMMARS.compile('start: "a" ("b" | "c")+')))

    def afresh(answer):
        return apply_logits_update(LOGITS, logits_processor.for_child().update_after(answer))

    logits_processor.update_after([A])
    assert np.array_equal(
        apply_logits_update(LOGITS, logits_processor.update_after_drafts([A], [B, B])), afresh([A, B, B])
    )
    assert (
        not np.isfinite(apply_logits_update(LOGITS, logits_processor.update_after_drafts([A], [A]))).any()
        and not logits_processor.failure
    )
    assert np.array_equal(apply_logits_update(LOGITS, logits_processor.update_after([A, C])), afresh([A, C]))
