"""From a request's body to jobs for the workers. Everything that can be refused is refused here, before the 200."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from proxy import limits
from proxy.api.openai.protocol import AllowedTools, Chat, Completion, NamedTool
from proxy.errors import ApiError
from proxy.processing import reasoning_parser
from proxy.processing.chat_prompt import ChatPrompt, encode_chat
from proxy.processing.served_model import ServedModel
from proxy.processing.structured_output import Constraint, ReasoningConfig, ToolConfig, constraint_of
from serving_core.errors import ContextOverflow, InvalidRequest
from serving_core.kv.block_hash import hash_fields
from serving_core.request import Capacity, SamplingParams, check_min_tokens
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.convert import sampling_message

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's is all the room there is
_NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt, for all its choices."""

    job: pb.EngineRequest
    keys: list[bytes]  # of the whole blocks that a cache could spare it
    echo: str = ""


@dataclass(frozen=True)
class GenerationRequest:
    body: Completion | Chat
    model: ServedModel
    tickets: Sequence[TokenizedPrompt]
    constraint: Constraint | None = None
    calling: ToolConfig | None = None
    thinking: ReasoningConfig | None = None

    @property
    def echo_only(self) -> bool:
        """A worker always samples one token, which is then dropped."""
        return self.body.max_tokens == 0 and not self.body.max_completion_tokens


def make_order(
    body: Completion | Chat, model: ServedModel, capacities: Set[Capacity], tenant: str = ""
) -> GenerationRequest:
    """It tokenizes and hashes, so call it off the event loop."""
    model.check_name(body.model)
    with blaming("messages" if isinstance(body, Chat) else "prompt"):
        texts: Sequence[str | list[int]]
        calling = thinking = None
        if isinstance(body, Chat):
            calling = _calling(body, model)
            prompt = encode_chat(
                model,
                body,
                body.tools if calling else [],
                max(capacity.room(0) for capacity in capacities),
                add_special_tokens=bool(body.add_special_tokens),
                to_cut=bool(body.truncate_prompt_tokens),
            )
            texts = [prompt.ids]
            thinking = _thinking(body, model, prompt)
        else:
            texts = body.prompt
        order = GenerationRequest(
            body, model, [], constraint_of(body, calling, thinking, model.codec.token_of), calling, thinking
        )
        _check_together(order, len(texts))
        scope = hash_fields(tenant=tenant.encode(), salt=body.cache_salt.encode()).hex()
        tickets = _tickets(order, texts, capacities, scope)
        if isinstance(body, Completion) and body.echo:
            echoed = sum(len(ticket.job.prompt) for ticket in tickets) * body.n * ((body.logprobs or 0) + 1)
            if echoed > limits.ECHOED:
                raise InvalidRequest(
                    f"Prompt tokens * n * (logprobs + 1) is {echoed}, over the limit of {limits.ECHOED}.",
                    "echo",
                )
        return dataclasses.replace(order, tickets=tickets)


@contextlib.contextmanager
def blaming(prompt_field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        param = prompt_field if error.param == "prompt" else error.param
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        raise ApiError(400, str(error), param, code) from None


def _calling(body: Chat, model: ServedModel) -> ToolConfig | None:
    choice, tools = body.tool_choice, body.tools
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if len({tool.function.name for tool in tools}) < len(tools):
        raise InvalidRequest("Two of the tools have the same name.", "tools")
    offered = {tool.function.name for tool in tools}
    if isinstance(choice, NamedTool):
        allowed, required = {choice.function.name}, True
    elif isinstance(choice, AllowedTools):
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        required = choice.allowed_tools.mode == "required"
    else:
        allowed, required = offered, choice == "required"
    if not allowed or not allowed <= offered:
        which = repr(min(allowed - offered)) if allowed else "a tool"
        raise InvalidRequest(f"tool_choice asks for {which}, which is not in tools.", "tool_choice")
    if (form := model.template.tool_format) is None:
        raise InvalidRequest(
            "This model's chat template writes tool calls in a format other than Hermes', Llama 3's and Mistral's "
            "list. If it is one of them after all, start Baton with --tool-call-parser.",
            "tools",
        )
    return ToolConfig(
        form,
        [tool.function for tool in tools if tool.function.name in allowed],
        required=required,
        several=body.parallel_tool_calls and not isinstance(choice, NamedTool),
        shown_others=allowed != offered,
    )


def _thinking(body: Chat, model: ServedModel, prompt: ChatPrompt) -> ReasoningConfig | None:
    """The request decides whether thoughts are separated, or else the operator, or else the template."""
    form = model.template.thought_format or reasoning_parser.THINK
    ending = prompt.quoted.rstrip()
    separate = model.separate_reasoning if body.separate_reasoning is None else body.separate_reasoning
    if separate is None:
        # A template turns thinking off by writing an empty thought.
        separate = model.template.thought_format is not None and not ending.endswith(form.closer)
    if not separate:
        return None
    last = body.messages[-1]
    begun = (last.content or "") if body.continue_final_message and last.role == "assistant" else ""
    in_mid_thought = begun.rfind(form.opener) > begun.rfind(form.closer)
    return ReasoningConfig(opened=in_mid_thought or ending.endswith(form.opener), form=form)


def _check_together(order: GenerationRequest, prompts: int) -> None:
    body = order.body
    if prompts * body.n > limits.ANSWERS:
        raise InvalidRequest(
            f"{prompts} prompts with n of {body.n} are over the limit of {limits.ANSWERS} answers.", "n"
        )
    if isinstance(body, Chat) and body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    if order.echo_only and not (isinstance(body, Completion) and body.echo):
        raise InvalidRequest("max_tokens is 0. It must be at least 1, except with echo.", "max_tokens")
    if order.constraint and prompts * len(order.constraint.grammar) > limits.SCHEMA_COPIES_BYTES:
        param, most = order.constraint.param, limits.SCHEMA_COPIES_BYTES >> 20
        raise InvalidRequest(f"The size of {param} times {prompts} prompts is over the limit of {most} MiB.", param)
    if order.constraint and body.ignore_eos:
        raise InvalidRequest(
            f"ignore_eos cannot go with {order.constraint.param}, which ends the answer.", "ignore_eos"
        )


def _tickets(
    order: GenerationRequest, texts: Sequence[str | list[int]], capacities: Set[Capacity], tenant: str
) -> list[TokenizedPrompt]:
    """What the prompts have in common, such as a long logit_bias, is checked and converted once."""
    body = order.body
    capacity = max(capacities, key=lambda capacity: capacity.room(0))
    sampling = _sampling(order, capacity)
    capacity.check_sampling(sampling)
    grammar = order.constraint.grammar if order.constraint else ""
    shared = pb.EngineRequest(sampling=sampling_message(sampling), tenant=tenant, grammar=grammar)

    tickets = []
    for text in texts:
        prompt, echo = _prompt_and_echo(order, text, capacity)
        job = pb.EngineRequest()
        job.CopyFrom(shared)
        job.sampling.max_tokens = _max_tokens(order, prompt, capacity, _common_room(capacities, len(prompt)))
        job.sampling.seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        job.prompt.extend(prompt)
        keys = order.model.keys_of(prompt, tenant) if sampling.prompt_logprobs is None else []
        tickets.append(TokenizedPrompt(job, keys, echo))
    return tickets


def _prompt_and_echo(order: GenerationRequest, text: str | list[int], capacity: Capacity) -> tuple[list[int], str]:
    body, codec = order.body, order.model.codec
    if isinstance(text, str):
        add = body.add_special_tokens is not False
        whole = codec.encode(text, capacity.room(0), add_special_tokens=add, to_cut=bool(body.truncate_prompt_tokens))
    else:
        capacity.check_ids(text, "prompt")
        whole = text
    prompt = whole[-body.truncate_prompt_tokens :] if body.truncate_prompt_tokens else whole
    if not (isinstance(body, Completion) and body.echo):
        return prompt, ""
    return prompt, text if isinstance(text, str) and len(prompt) == len(whole) else codec.spell(prompt)


def _max_tokens(order: GenerationRequest, prompt: Sequence[int], capacity: Capacity, room: int) -> int:
    body = order.body
    usual = int(order.model.defaults.get("max_new_tokens", room)) if isinstance(body, Chat) else _COMPLETION_TOKENS
    asked = 1 if order.echo_only else body.max_completion_tokens or body.max_tokens
    max_tokens = asked or min(max(usual, body.min_tokens), room)
    try:
        capacity.check(prompt, max_tokens)
    except InvalidRequest as error:
        if body.max_completion_tokens and error.param == "max_tokens":
            error.param = "max_completion_tokens"
        raise
    check_min_tokens(body.min_tokens, max_tokens)
    return max_tokens


def _sampling(order: GenerationRequest, capacity: Capacity) -> SamplingParams:
    """Each prompt then gets its own `max_tokens` and `seed`."""
    body, defaults = order.body, order.model.defaults
    settled: dict[str, Any] = {
        name: defaults.get(name, neutral) if getattr(body, name) is None else getattr(body, name)
        for name, neutral in _NEUTRAL.items()
    }
    settled["top_k"] = int(settled["top_k"]) if 0 < settled["top_k"] < capacity.vocab_size else 0
    if not settled["top_p"]:
        settled |= {"top_p": 1.0, "top_k": 1}
    if isinstance(body, Chat):
        logprobs = body.top_logprobs if body.logprobs else None
        scores = None
    else:
        logprobs = body.logprobs
        scores = body.logprobs if body.echo else None
    return SamplingParams(
        max_tokens=capacity.room(0),
        min_tokens=body.min_tokens,
        logprobs=logprobs,
        prompt_logprobs=scores,
        stop_token_ids=frozenset([*body.stop_token_ids, *([] if body.ignore_eos else order.model.codec.end_token_ids)]),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logit_bias=tuple(body.logit_bias.items()),
        choices=body.n,
        **settled,
    )


def _common_room(capacities: Set[Capacity], prompt_len: int) -> int:
    """What every worker that fits the prompt can add to it. More would leave the router only the largest."""
    return min((room for capacity in capacities if (room := capacity.room(prompt_len)) > 0), default=1)
