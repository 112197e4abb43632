"""A request that has been checked and tokenized, and is ready to dispatch. It knows no wire format."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from proxy.processing.chat_history import SHORT_ID_CHARS
from proxy.processing.inputs import StructuredOutput, ToolDefinition
from proxy.processing.mistral_tool_parser import MistralToolParser
from proxy.processing.reasoning_parser import THINK, ReasoningFormat, ReasoningParser
from proxy.processing.served_model import ServedModel
from proxy.processing.tool_parser import MISTRAL, ToolFormat, ToolParser
from serving_core.rpc import baton_pb2 as pb


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt as a worker gets it. All its choices share it."""

    engine_request: pb.EngineRequest
    block_hashes: list[bytes]  # of the full blocks that a prefix cache could supply
    echo_text: str = ""  # the prompt as the reply repeats it


@dataclass(frozen=True)
class OutputOptions:
    """How a choice's tokens become text."""

    stop: Sequence[str] = ()
    include_stop_str: bool = False
    min_tokens: int = 0  # a stop string that these first tokens complete is ordinary text
    skip_special_tokens: bool = True
    continues_prompt: bool = True  # the text goes on from the prompt's, so a space at its start is kept
    echo_only: bool = False  # no answer is wanted. A worker always samples one token, which is dropped.


@dataclass(frozen=True)
class ToolConfig:
    """The tool calls that an answer may or must have."""

    format: ToolFormat
    tools: Sequence[ToolDefinition]  # those that may be called
    required: bool
    parallel: bool
    prompt_has_others: bool = False  # the prompt also shows tools that may not be called

    @property
    def needs_grammar(self) -> bool:
        if self.required or self.prompt_has_others or not self.parallel:
            return True
        return any(tool.strict for tool in self.tools)

    def new_parser(self) -> ToolParser | MistralToolParser:
        names = {tool.name for tool in self.tools}
        if self.format == MISTRAL:
            return MistralToolParser(names)
        return ToolParser(self.format, names)

    def new_call_id(self) -> str:
        """Make an id that the model's template accepts when the client sends the call back."""
        digits = secrets.token_hex(12)
        return digits[:SHORT_ID_CHARS] if self.format == MISTRAL else f"call_{digits}"


@dataclass(frozen=True)
class ReasoningConfig:
    """An answer may start with reasoning, which is kept apart from its content."""

    opened: bool  # the prompt has already written the opening tag
    format: ReasoningFormat = THINK

    def new_parser(self) -> ReasoningParser:
        return ReasoningParser(self.format, opened=self.opened)


@dataclass(frozen=True)
class Constraint:
    """The grammar that an answer must follow."""

    grammar: str
    param: str  # the client's field, for an error to name


@dataclass(frozen=True)
class GenerationRequest:
    """Everything that the proxy needs to run one API call on the workers, and to turn their tokens into text."""

    model: ServedModel
    prompts: Sequence[TokenizedPrompt]
    n: int = 1  # choices for each prompt
    output: OutputOptions = OutputOptions()
    structured_output: StructuredOutput | None = None
    tool_config: ToolConfig | None = None
    reasoning_config: ReasoningConfig | None = None
    constraint: Constraint | None = None  # made from the three fields above
