"""Commits the decodes that simply go on, which are nearly all of a busy worker's tokens.

This loop runs 100,000 times a second on a node, so it calls nothing for a token that it can avoid.
`Scheduler._commit_chunk` gives the same result for any token, and takes all those that are left here.
"""

from collections.abc import Sequence

from serving_core.request import Request, State
from serving_core.scheduling.kv_cache_manager import KVCacheManager
from serving_core.scheduling.outputs import PlainTokens
from serving_core.scheduling.step import NOT_FINITE


def commit_plain_tokens(
    requests: Sequence[Request], token_ids: Sequence[int], kv: KVCacheManager, block_size: int
) -> tuple[PlainTokens, list[int]]:
    """Append each token that is plain. Returns those, and the indices of the others."""
    running = State.RUNNING
    plain_requests = []
    plain_ids = []
    others = []
    for index, request in enumerate(requests):
        token_id = token_ids[index]
        sampling = request.sampling
        length = len(request.tokens)
        is_plain = (
            request.state is running
            and token_id != NOT_FINITE
            and request.prompt_len < length < request.max_len - 1  # neither the first token nor the last
            and token_id not in sampling.stop_token_ids
            and sampling.logprobs is None
            and request.num_computed_before_loss < length  # it is not being recomputed
            and not request.pinned_blocks.blocks
        )
        if not is_plain:
            others.append(index)
            continue
        request.num_in_flight_tokens -= 1
        request.num_computed_tokens = length
        if length % block_size == 0:
            kv.cache_full_blocks(request, start=length // block_size - 1)
        request.tokens.append(token_id)
        plain_requests.append(request)
        plain_ids.append(token_id)
    return PlainTokens(plain_requests, plain_ids), others
