"""One choice of a reply in OpenAI's shapes: piece by piece for a stream, or all at once."""

import asyncio
from array import array
from collections.abc import Sequence

from proxy.api.openai import logprobs
from proxy.api.openai.protocol import Chat, Completion, Json
from proxy.processing.output_processor import FinishInfo, OutputDelta
from proxy.processing.request import GenerationRequest, TokenizedPrompt
from proxy.processing.tokenizer import Tokenizer
from proxy.processing.tool_parser import ParsedText, ToolCallDelta
from serving_core.rpc import baton_pb2 as pb

_SLICE_CHARS = 1024  # read for thoughts and calls between two turns of the event loop


class KeptAnswer:
    """A choice's pieces so far, packed: a whole reply may have millions of tokens."""

    def __init__(self, *, with_logprobs: bool) -> None:
        self.token_ids = array("I")
        self.ending: FinishInfo | None = None
        self._with_logprobs = with_logprobs
        self._text = bytearray()
        self._scored_tokens = bytearray()  # serialised outputs, which parse as one when laid end to end

    def add(self, piece: OutputDelta) -> None:
        self._text += piece.text.encode()
        self.ending = piece.ending
        for token in piece.tokens:
            self.token_ids.append(token.id)
        if self._with_logprobs:
            self._scored_tokens += pb.Output(tokens=piece.tokens).SerializeToString()

    def text(self) -> str:
        return self._text.decode()

    def scored_tokens(self) -> Sequence[pb.Token]:
        return pb.Output.FromString(bytes(self._scored_tokens)).tokens


class Echo:
    """A prompt that its choices repeat. Its logprobs are written once for them all, and let go after the last."""

    def __init__(self, tokenizer: Tokenizer, ticket: TokenizedPrompt, choices: int) -> None:
        self.text = ticket.echo_text
        self.scores: Sequence[pb.Token] = ()
        self._tokenizer = tokenizer
        self._prompt = ticket.engine_request.prompt
        self._choices_to_come = choices
        self._logprobs: logprobs.Columns = {}

    async def take_logprobs(self) -> logprobs.Columns:
        columns = self._logprobs or await logprobs.prompt_logprobs(
            self._tokenizer, self.text, self._prompt, self.scores
        )
        self._choices_to_come -= 1
        self._logprobs = columns if self._choices_to_come else {}
        return columns


class CompletionWriter:
    """Writes one choice of a completion."""

    def __init__(self, order: GenerationRequest, body: Completion, echo: Echo | None) -> None:
        self._echo = echo  # until it has been written
        self._logprobs = None
        if body.logprobs is not None:
            offset = len(echo.text) if echo else 0
            self._logprobs = logprobs.CompletionLogprobs(order.model.tokenizer, body.skip_special_tokens, offset)

    async def delta(self, piece: OutputDelta) -> Json:
        if self._echo:
            return await self._write(piece.text, piece.tokens, piece.ending)
        return {
            "text": piece.text,
            "logprobs": self._logprobs and self._logprobs.of(piece.tokens),
            "finish_reason": piece.ending and piece.ending.finish_reason,
        }

    async def whole(self, answer: KeptAnswer) -> Json:
        return await self._write(answer.text(), answer.scored_tokens(), answer.ending)

    async def _write(self, text: str, tokens: Sequence[pb.Token], ending: FinishInfo | None) -> Json:
        echo = self._echo
        self._echo = None
        scored = None
        if self._logprobs:
            of_prompt = await echo.take_logprobs() if echo else {}
            of_answer = await logprobs.in_slices(self._logprobs.of, tokens)
            scored = logprobs.as_json([of_prompt, of_answer])
        return {
            "text": echo.text + text if echo else text,
            "logprobs": scored,
            "finish_reason": ending and ending.finish_reason,
        }


class ChatWriter:
    """Writes one choice of a chat, with its thoughts and its tool calls apart from its content."""

    def __init__(self, order: GenerationRequest, body: Chat) -> None:
        self._body = body
        self._tokenizer = order.model.tokenizer
        self._started = False
        self._thoughts = order.reasoning_config and order.reasoning_config.new_parser()
        self._calling = order.tool_config
        self._calls = order.tool_config and order.tool_config.new_parser()

    async def delta(self, piece: OutputDelta) -> Json:
        thought, found = self._read(piece.text, last=piece.ending is not None)
        return {
            "delta": self._message(thought, found),
            "logprobs": self._logprobs(piece.tokens) | {"refusal": None} if self._body.logprobs else None,
            "finish_reason": self._finish_reason(piece.ending),
        }

    async def whole(self, answer: KeptAnswer) -> Json:
        thought, found = await self._read_in_slices(answer.text())
        scored = None
        if self._body.logprobs:
            columns = await logprobs.in_slices(self._logprobs, answer.scored_tokens())
            scored = logprobs.as_json([columns]) | {"refusal": None}
        return {
            "message": self._message(thought, found) | {"refusal": None},
            "logprobs": scored,
            "finish_reason": self._finish_reason(answer.ending),
        }

    def _read(self, text: str, *, last: bool) -> tuple[str, ParsedText]:
        """The thought, and the content and calls, that are now certain."""
        thought = ""
        if self._thoughts:
            thought, text = self._thoughts.push(text, last=last)
        if not self._calls:
            return thought, ParsedText(text)
        found = self._calls.push(text)
        if last:
            found.content += self._calls.finish()
        return thought, found

    async def _read_in_slices(self, text: str) -> tuple[str, ParsedText]:
        thoughts, contents = [], []
        calls: list[ToolCallDelta] = []
        for start in range(0, len(text) + 1, _SLICE_CHARS):
            if start:
                await asyncio.sleep(0)
            end = start + _SLICE_CHARS
            thought, found = self._read(text[start:end], last=end > len(text))
            thoughts.append(thought)
            contents.append(found.content)
            for part in found.calls:
                if part.name is None:
                    calls[-1].arguments += part.arguments
                else:
                    calls.append(part)
        return "".join(thoughts), ParsedText("".join(contents), calls)

    def _message(self, thought: str, found: ParsedText) -> Json:
        message: Json = {} if self._started else {"role": "assistant"}
        self._started = True
        message["content"] = None if found.calls and not found.content else found.content
        if thought and self._body.include_reasoning:
            message["reasoning_content"] = thought
        if found.calls:
            message["tool_calls"] = [self._call(part) for part in found.calls]
        return message

    def _call(self, part: ToolCallDelta) -> Json:
        call: Json = {"index": part.index} if self._body.stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        function = {"name": part.name, "arguments": part.arguments}
        assert self._calling
        return call | {"id": self._calling.new_call_id(), "type": "function", "function": function}

    def _logprobs(self, tokens: Sequence[pb.Token]) -> Json:
        return logprobs.chat_logprobs(self._tokenizer, tokens)

    def _finish_reason(self, ending: FinishInfo | None) -> str | None:
        if ending is None:
            return None
        ends_with_calls = ending.finish_reason == "stop" and self._calls and self._calls.complete
        return "tool_calls" if ends_with_calls else ending.finish_reason
