"""Grammars, in llguidance's Lark dialect, as matchers over a model's tokens."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb

# llguidance recurses over a grammar, and a stack overflow ends the process. The proxy first tries each grammar in a
# process of its own, on a quarter of the stack that a worker's threads have.
WORKER_STACK_BYTES = 64 << 20
_COMPILERS, _KEPT = 2, 16


class Grammars:
    """Making one holds the GIL for a good part of a second. `compile` lets go of it."""

    def __init__(self, model: pb.TextModel, vocab_size: int) -> None:
        self._tokenizer, self._lack = None, "it has no end token"
        if ends := list(model.end_token_ids):
            try:
                self._tokenizer = LLTokenizer(model.tokenizer_json, eos_token=ends)
                if self._tokenizer.vocab_size < vocab_size:
                    self._tokenizer = LLTokenizer(model.tokenizer_json, n_vocab=vocab_size, eos_token=ends)
            except ValueError as error:
                self._lack = f"llguidance cannot read its tokenizer ({error})"

    def compile(self, grammar: str) -> LLMatcher:
        if self._tokenizer is None:
            raise InvalidRequest(f"This model's output cannot be constrained: {self._lack}.")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequest(failure_of(matcher))
        return matcher


class Matchers:
    """Compiles off the event loop, and once for all the prompts that share a grammar. Tenants share none."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars, self._threads = grammars, ThreadPoolExecutor(_COMPILERS, "grammar")
        self._recent: dict[tuple[str, str], asyncio.Future[LLMatcher]] = {}  # least recently used first

    async def get(self, grammar: str, tenant: str) -> LLMatcher:
        """To be copied, never advanced."""
        if (compiling := self._recent.pop((grammar, tenant), None)) is None:
            compiling = asyncio.get_running_loop().run_in_executor(self._threads, self._grammars.compile, grammar)
        self._recent[grammar, tenant] = compiling
        if len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]
        return await asyncio.shield(compiling)


def failure_of(matcher: LLMatcher) -> str:
    """Without the listing of the grammar, which is ours and not the user's."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    if lines[0].startswith("NoExtension"):
        return "no text can satisfy it"
    first = lines[0].partition("): ")[2] if lines[0].startswith("at ") else lines[0]
    return next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), first)[:300]
