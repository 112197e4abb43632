"""Steps across a worker's ranks.

Rank 0 schedules each step and sends the plan to the others. All of them then run it, but only the
tokens that rank 0 samples count.
"""

import contextlib
import socket
import time
from collections.abc import Iterator, Sequence

from kv_transfer.transports.nccl.device_lock import DeviceLock
from model_engine.runners.base import Collect, Runner
from serving_core.kv.block_hash import BlockHasher
from serving_core.request import Request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.framing import framed
from serving_core.sampling import SamplingParams, Token
from serving_core.scheduling.outputs import Chunk

# Stands for every request on the other ranks, which know only chunks.
_PLACEHOLDER = Request("", [], SamplingParams(1, prompt_logprobs=0), BlockHasher(b"", "", 1))
_FAILURE_DELAY_S = 2.0


class LeaderRunner:
    """Rank 0's `Runner`. It sends a step to the other ranks at launch, and runs its own part when collected.

    So earlier pipeline stages start on a step at once, while this one may still have others to finish.
    """

    runs_ahead = False  # the other ranks learn a sampled token only from the next plan

    def __init__(self, own: Runner, followers: Sequence[socket.socket]) -> None:
        self.kv_buffers = own.kv_buffers
        self._own = own
        self._followers = followers

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        plan = _encode(chunks)
        with _delaying_failure():
            for follower in self._followers:
                follower.sendall(framed(plan))

        def collect() -> list[Token | None]:
            with _delaying_failure():
                return self._own.launch(chunks)()

        return collect


def follow(runner: Runner, plan: pb.StepPlan, device_lock: DeviceLock) -> None:
    """Run one step on a rank other than 0."""
    chunks = _decode(plan)
    with _delaying_failure(), device_lock.step():
        runner.launch(chunks)()


def _encode(chunks: Sequence[Chunk]) -> pb.StepPlan:
    plan = pb.StepPlan()
    for chunk in chunks:
        plan.chunks.add(
            start=chunk.start,
            tokens=chunk.tokens,
            blocks=chunk.blocks,
            choices=chunk.sampling.choices if chunk.sampling else 0,
            prompt_logprob_ids=chunk.prompt_logprob_ids,
            block_copy=chunk.block_copy,
            num_draft_tokens=chunk.num_draft_tokens,
        )
    return plan


def _decode(plan: pb.StepPlan) -> list[Chunk]:
    """Chunks with the same sample rows as rank 0's, so that all ranks make the same collective calls."""
    return [
        Chunk(
            _PLACEHOLDER,
            each.start,
            list(each.tokens),
            list(each.blocks),
            SamplingParams(1, choices=each.choices) if each.choices else None,
            prompt_logprob_ids=list(each.prompt_logprob_ids),
            block_copy=(each.block_copy[0], each.block_copy[1]) if each.block_copy else None,
            num_draft_tokens=each.num_draft_tokens,
        )
        for each in plan.chunks
    ]


@contextlib.contextmanager
def _delaying_failure() -> Iterator[None]:
    """A failure may come from another rank's death. The delay lets that rank's watcher exit first, and say why."""
    try:
        yield
    except (RuntimeError, OSError):
        time.sleep(_FAILURE_DELAY_S)
        raise
