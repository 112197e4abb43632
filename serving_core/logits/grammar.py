"""Grammars, in llguidance's Lark dialect, as matchers over a model's tokens."""

import asyncio
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from serving_core.errors import InvalidRequest
from serving_core.rpc import baton_pb2 as pb

# llguidance recurses over a grammar, and a stack overflow ends the process. The proxy first tries each grammar in a
# process of its own, on a quarter of the stack that a worker's threads have.
WORKER_STACK_BYTES = 64 << 20
_KEPT = 16  # compiled grammars
_LARGE_CHARS = 8 << 10
_MOST_ROW_ITEMS = 1 << 16  # an object that needs more takes over a minute to compile


@dataclass(frozen=True, eq=False)
class Grammar:
    """A compiled grammar, and the CPU time that compiling it took."""

    start: LLMatcher  # before any token. It is only copied, so requests can share it.
    compile_s: float = 0.0


class GrammarCompiler:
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
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_limits_for(grammar))
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequest(failure_of(matcher))
        return matcher


@dataclass
class _Compilation:
    job: Future[Grammar]
    waiters: int = 0


class GrammarCache:
    """Compiles off the event loop, and once for all the prompts that share a grammar. Tenants share none."""

    def __init__(self, grammars: GrammarCompiler) -> None:
        self._grammars = grammars
        self._for_small = ThreadPoolExecutor(2, "grammar")
        self._for_large = ThreadPoolExecutor(1, "large grammar")  # which can take seconds, and so would hold those up
        self._compilations: dict[tuple[str, str], _Compilation] = {}  # least recently used first

    async def get(self, text: str, tenant: str) -> Grammar:
        key = (text, tenant)
        compilation = self._compilations.pop(key, None) or self._start(text)
        self._compilations[key] = compilation
        compilation.waiters += 1
        try:
            if compilation.job.done():
                return compilation.job.result()
            return await asyncio.shield(asyncio.wrap_future(compilation.job))
        finally:
            compilation.waiters -= 1
            if not compilation.waiters and compilation.job.cancel():  # it had not begun
                del self._compilations[key]
            self._forget_old()

    def _start(self, text: str) -> _Compilation:
        threads = self._for_large if len(text) > _LARGE_CHARS else self._for_small
        return _Compilation(threads.submit(self._compile, text))

    def _compile(self, text: str) -> Grammar:
        started_s = time.thread_time()
        start = self._grammars.compile(text)
        return Grammar(start, time.thread_time() - started_s)

    def _forget_old(self) -> None:
        unwanted = [key for key, compilation in self._compilations.items() if not compilation.waiters]
        for key in unwanted[:-_KEPT]:
            del self._compilations[key]


def _limits_for(grammar: str) -> LLParserLimits:
    """llguidance's own limits on the parser's items, which grow here with the grammar.

    It meets them only in mid-answer. An object takes four items in a row for each optional property, and anyOf one for
    each alternative. Both take more characters than that to write.
    """
    usual = LLParserLimits()
    row_items = max(usual.max_items_in_row, min(len(grammar), _MOST_ROW_ITEMS))
    step_items = usual.step_max_items * row_items // usual.max_items_in_row
    return LLParserLimits(max_items_in_row=row_items, step_max_items=step_items, verbose_errors=False)


def failure_of(matcher: LLMatcher) -> str:
    """Without the listing of the grammar, which is ours and not the user's."""
    lines = [line.strip() for line in matcher.get_error().splitlines()]
    if lines[0].startswith("NoExtension"):
        return "no text can satisfy it"
    first = lines[0].partition("): ")[2] if lines[0].startswith("at ") else lines[0]
    return next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), first)[:300]
