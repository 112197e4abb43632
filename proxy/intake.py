"""From a request's body to a job for the workers. Everything that can be refused is refused here, before the 200."""

import secrets
from collections.abc import Set
from dataclasses import dataclass

from proxy.cluster import ServedModel
from proxy.errors import ApiError
from proxy.schema import Chat, Completion
from serving_core.errors import InvalidRequest
from serving_core.messages import baton_pb2 as pb
from serving_core.request import Capacity

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's is all the room there is


@dataclass(frozen=True)
class Order:
    body: Completion | Chat
    model: ServedModel
    job: pb.Job
    keys: list[bytes]  # of the prompt's whole blocks


def make_order(body: Completion | Chat, model: ServedModel, capacities: Set[Capacity]) -> Order:
    """It tokenizes and hashes, so call it off the event loop."""
    model.check_name(body.model)
    try:
        job = _make_job(body, model, capacities)
    except InvalidRequest as error:
        param = "messages" if error.param == "prompt" and isinstance(body, Chat) else error.param
        raise ApiError(400, str(error), param) from None
    return Order(body, model, job, model.keys_of(job.prompt, job.tenant))


def _make_job(body: Completion | Chat, model: ServedModel, capacities: Set[Capacity]) -> pb.Job:
    capacity = max(capacities, key=lambda capacity: capacity.room(0))
    context = capacity.max_model_len
    if isinstance(body, Chat):
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        prompt = model.codec.encode_chat(messages, context, add_special_tokens=body.add_special_tokens is True)
        max_tokens = body.max_completion_tokens or body.max_tokens or _common_room(capacities, len(prompt))
        logprobs = body.top_logprobs if body.logprobs else None
    else:
        if isinstance(body.prompt, str):
            prompt = model.codec.encode(body.prompt, context, add_special_tokens=body.add_special_tokens is not False)
        else:
            prompt = body.prompt
        max_tokens = body.max_tokens or min(_COMPLETION_TOKENS, _common_room(capacities, len(prompt)))
        logprobs = body.logprobs
    capacity.check(prompt, max_tokens)
    capacity.check_ids(body.stop_token_ids, "stop_token_ids")
    sampling = pb.Sampling(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_k=body.top_k if 0 < body.top_k < capacity.vocab_size else 0,
        top_p=body.top_p,
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        logprobs=logprobs,
        stop_token_ids={*body.stop_token_ids, *([] if body.ignore_eos else model.codec.end_token_ids)},
    )
    return pb.Job(prompt=prompt, sampling=sampling, tenant=body.cache_salt)


def _common_room(capacities: Set[Capacity], prompt_len: int) -> int:
    """What every worker that fits the prompt can add to it. More would leave the router only the largest."""
    return min((room for capacity in capacities if (room := capacity.room(prompt_len)) > 0), default=1)
