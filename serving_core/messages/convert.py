"""Between the wire's messages and the core's records."""

from serving_core.messages import baton_pb2 as pb
from serving_core.request import MAX_LOGPROBS, Capacity, Sampling, Token


def sampling_from(message: pb.Sampling) -> Sampling:
    return Sampling(
        max_tokens=message.max_tokens,
        temperature=message.temperature,
        top_k=message.top_k,
        top_p=message.top_p or 1.0,
        seed=message.seed,
        logprobs=min(message.logprobs, MAX_LOGPROBS) if message.HasField("logprobs") else None,
        stop_token_ids=frozenset(message.stop_token_ids),
    )


def token_message(token: Token) -> pb.Token:
    if token.logprob is None:
        return pb.Token(id=token.id)
    return pb.Token(
        id=token.id,
        logprob=token.logprob,
        top_ids=[token_id for token_id, _ in token.top],
        top_logprobs=[logprob for _, logprob in token.top],
    )


def capacity_of(worker: pb.WorkerInfo) -> Capacity:
    return Capacity(worker.vocab_size, worker.max_model_len, worker.blocks_total * worker.block_size)
