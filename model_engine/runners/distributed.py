"""Rank 0 plans each step, and tells the others. All then run it, but only rank 0's tokens count."""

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

_NOBODY = Request("", [], SamplingParams(1, prompt_logprobs=0), BlockHasher(b"", "", 1))
_NOTICE_S = 2.0


class LeaderRunner:
    """Earlier stages start on a step at once, while this one may still have others to finish."""

    runs_ahead = False  # the other ranks learn a token only by way of the next plan

    def __init__(self, own: Runner, followers: Sequence[socket.socket]) -> None:
        self._own, self._followers, self.kv_buffers = own, followers, own.kv_buffers

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        plan = pb.StepPlan()
        for chunk in chunks:
            choices = chunk.sampling.choices if chunk.sampling else 0
            plan.chunks.add(
                start=chunk.start,
                tokens=chunk.tokens,
                blocks=chunk.blocks,
                choices=choices,
                prompt_logprob_ids=chunk.prompt_logprob_ids,
                block_copy=chunk.block_copy,
                num_draft_tokens=chunk.num_draft_tokens,
            )
        with in_company():
            for follower in self._followers:
                follower.sendall(framed(plan))

        def collect() -> list[Token | None]:
            with in_company():
                return self._own.launch(chunks)()

        return collect


def follow(runner: Runner, plan: pb.StepPlan, device_lock: DeviceLock) -> None:
    chunks = [
        Chunk(
            _NOBODY,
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
    with in_company(), device_lock.step():
        runner.launch(chunks)()


@contextlib.contextmanager
def in_company() -> Iterator[None]:
    """If a failure comes of another rank's death, whoever watches that rank ends the process first, and says why."""
    try:
        yield
    except (RuntimeError, OSError):
        time.sleep(_NOTICE_S)
        raise
