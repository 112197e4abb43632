import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from serving_core.logits.grammar import GrammarCache, GrammarCompiler
from serving_core.rpc import baton_pb2 as pb
from tests.support.tiny import END, byte_tokenizer
from tests.support.waiting import until

TOKENIZER = byte_tokenizer()
GRAMMARS = GrammarCompiler(pb.TextModel(tokenizer_json=TOKENIZER.to_str(), end_token_ids=[END]), END + 1)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(700)}},
        {"anyOf": [{"type": "object", "properties": {f"p{n}": {}}, "required": [f"p{n}"]} for n in range(2100)]},
    ],
    ids=["optional properties", "alternatives"],
)
def test_a_wide_schema_that_compiles_can_be_followed_to_its_end(schema):
    matcher = GRAMMARS.compile(f"start: %json {json.dumps(schema)}")
    for token in TOKENIZER.encode('{"p1":1,"p600":2}').ids:
        matcher.consume_token(token)
        matcher.compute_bitmask()
    assert matcher.get_error() == "" and matcher.is_accepting()


async def test_a_worker_compiles_small_grammars_beside_large_ones_and_none_that_nobody_awaits():
    gate, compiled = threading.Event(), []

    def compile_grammar(text):
        compiled.append(text.strip())
        if text != "small":
            gate.wait()

    matchers = GrammarCache(SimpleNamespace(compile=compile_grammar))
    names = [*map(str, range(20)), "0"]  # more than are kept
    large = [asyncio.ensure_future(matchers.get(name.ljust(9999), "")) for name in names]
    try:
        await until(lambda: compiled)
        await matchers.get("small", "")
        for abandoned in large[1:19]:
            abandoned.cancel()
        await asyncio.wait(large[1:19])
    finally:
        gate.set()
    assert await large[0] is await large[20]
    await large[19]
    assert compiled == ["0", "small", "19"]
