"""What the engine asks of the code that runs a step on a device."""

from collections.abc import Callable, Sequence
from typing import Protocol

from kv_transfer.transports.base import KVBuffers
from serving_core.sampling import Token
from serving_core.scheduling.outputs import Chunk

# Waits for a step to end. It returns a token for each of the step's sample rows (see
# sampling/rows.py), or None where the logits were not numbers.
Collect = Callable[[], list[Token | None]]


class Runner(Protocol):
    """Runs the model over a step's chunks and samples the next tokens."""

    # Whether a step may be launched before the previous one is collected. Its chunks may then
    # continue the previous step's, from tokens that only the device knows so far.
    runs_ahead: bool
    kv_buffers: KVBuffers  # how a transfer reads and writes this runner's KV blocks

    def launch(self, chunks: Sequence[Chunk]) -> Collect:
        """Start the step, which writes the chunks' KV into their blocks."""
