"""The request bodies. With unsupported.py: a field that would change the answer is honoured or refused."""

import contextlib
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from proxy import limits
from serving_core.sampling import MAX_CHOICES, MAX_LOGPROBS

Json = dict[str, Any]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARS)]
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]

# pydantic holds the GIL while it makes an error for each bad item, so it must stop at the first, or never see many.
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]


def _few_keys(data: Any) -> Any:
    if isinstance(data, dict) and len(data) > limits.TOKEN_LIST:
        raise ValueError(f"it has {len(data)} entries, and the limit is {limits.TOKEN_LIST}")
    return data


def _from_json_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parsed = orjson.loads(value)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if limits.too_deep(parsed):
        raise ValueError(f"nested more than {limits.NESTING} deep, which is the limit")
    return parsed


def _from_cut_json(text: str) -> Any:
    """As much of it as there is, down to the start of a string."""
    return from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")


class _Object(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        if not isinstance(_few_keys(data), dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


_BESIDE_A_SCHEMA = ("name", "description", "strict")


class NamedSchema(_Object):
    body: Json = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _no_misplaced_schema(cls, data: Any) -> Any:
        """It would be ignored, and the answer be any object."""
        if isinstance(data, dict) and data.get("schema") is None:
            strays = [name for name, value in data.items() if value is not None and name not in _BESIDE_A_SCHEMA]
            if strays:
                raise ValueError(f'has {strays[0][:80]!r} but no "schema". Write {{"name": ..., "schema": ...}}')
        return data


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_bare_schema(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("schema") is not None:
            raise ValueError('write a schema as {"type": "json_schema", "json_schema": {"schema": ...}}')
        return data

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given when, and only when, the type is "json_schema"')
        return self


class StructuredOutputs(_Object):
    model_config = ConfigDict(extra="forbid")

    json_schema: Json | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[List[str], Field(min_length=1)] | None = None

    @field_validator("json_schema", mode="before", json_schema_input_type=Json | str)
    @classmethod
    def _schema_as_text(cls, schema: Any) -> Any:
        return _from_json_text(schema)

    @model_validator(mode="after")
    def _just_one(self) -> "StructuredOutputs":
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        return self


class ForModel(_Object):
    model: str | None = None


class Generation(ForModel):
    """What completions and chat have in common. A sampling field that is None takes the model's own default."""

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] = 0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_keys)] = {}
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    stop: Annotated[List[Stop], Field(max_length=limits.STOPS)] = []
    stop_token_ids: Annotated[List[int], Field(max_length=limits.TOKEN_LIST)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None  # by default a completion has them, and a chat leaves it to its template
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=str | list[Stop])
    @classmethod
    def _one_stop_or_several(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop


class Completion(Generation):
    prompt: list[str | list[int]]
    echo: bool = False
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[int] | list[str | list[int]])
    @classmethod
    def _one_prompt_or_several(cls, prompt: Any) -> Any:
        prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
        if len(prompts) > limits.PROMPTS:
            raise ValueError(f"there are {len(prompts)} prompts, and the limit is {limits.PROMPTS}")
        for each in prompts:
            if not (isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))):
                raise ValueError("must be a string or a list of token ids, or a list of those")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_means_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


class Function(_Object):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _of_an_object(cls, schema: Json) -> Json:
        if schema.get("type", "object") != "object" or not isinstance(schema.get("properties", {}), dict):
            raise ValueError('must be a JSON schema of type "object"')
        return schema


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(_Object):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(_Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[List[NamedTool], Field(max_length=limits.TOOLS)]


class AllowedTools(_Object):
    """The model is shown all the tools, so that the prompt stays cached, but may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class CalledFunction(_Object):
    name: str
    arguments: Json = {}  # as templates want them; clients send them as text

    @field_validator("arguments", mode="before", json_schema_input_type=str)
    @classmethod
    def _from_text(cls, arguments: Any) -> Any:
        """A model wrote them, and may have been cut short or written no JSON. That is no fault of the client's."""
        if not isinstance(arguments, str):
            return arguments
        text = arguments.strip() or "{}"
        for parse in (orjson.loads, _from_cut_json):
            with contextlib.suppress(ValueError):
                parsed = parse(text)
                if isinstance(parsed, dict) and not limits.too_deep(parsed):
                    return parsed
        return {"arguments": arguments}


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(_Object):
    type: Literal["text"]
    text: str


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _no_older_forms(cls, data: Any) -> Any:
        for name in ("function_call", "audio"):
            if isinstance(data, dict) and data.get(name):
                raise ValueError(f"{name} is not supported")
        return data

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError('only parts of type "text" are supported')
        return "\n".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if self.role != "assistant" and self.content is None:
            raise ValueError("content is required")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant's message has tool_calls")
        return self


class Conversation(_Object):
    """What goes into the chat template."""

    messages: Annotated[List[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=limits.TOOLS)] = []
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False


class Chat(Generation, Conversation):
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool | None = None  # by default, as --reasoning-parser says
    include_reasoning: bool = True

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_error_for_all_forms(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValueError:
            named = '{"type": "function", "function": {"name": ...}}'
            allowed = '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
            raise ValueError(f'must be "none", "auto", "required", {named} or {allowed}') from None


class TokenizeOptions(ForModel):
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeOptions):
    prompt: str


class TokenizeChat(TokenizeOptions, Conversation):
    tool_choice: str | Json = "auto"


class Detokenize(ForModel):
    tokens: List[int]


class RoleChange(_Object):
    role: Literal["prefill", "decode", "unified"]
