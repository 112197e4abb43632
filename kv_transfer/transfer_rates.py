"""Measures how fast KV blocks arrive, for the router's cost model and for metrics."""

from collections import defaultdict

from serving_core.rpc import baton_pb2 as pb

_DECAY = 0.95  # of the measured rate, with each batch
_OUTLIER_FACTOR = 10.0
_GUESSED_BYTES_S = 1e9  # until a transfer has been measured


class _Rate:
    """A moving average of a block's time to arrive, from its gather to its scatter."""

    def __init__(self) -> None:
        self.total_blocks = 0
        self._blocks = 0.0
        self._seconds = 0.0

    @property
    def block_s(self) -> float | None:
        return self._seconds / self._blocks if self._blocks else None

    def add(self, blocks: int, seconds: float) -> None:
        self.total_blocks += blocks
        self._blocks = _DECAY * self._blocks + blocks
        self._seconds = _DECAY * self._seconds + seconds


class TransferRates:
    """The recent speed of a worker's incoming transfers, overall and by transport."""

    def __init__(self) -> None:
        self._overall = _Rate()
        self._by_transport = defaultdict[str, _Rate](_Rate)

    @property
    def block_s(self) -> float | None:
        """The time to receive one block, or None if none has come yet."""
        return self._overall.block_s

    def observe(self, transport: str, blocks: int, seconds: float) -> None:
        rate = self._by_transport[transport]
        if rate.block_s:  # one stall says little about the link
            seconds = min(seconds, _OUTLIER_FACTOR * rate.block_s * blocks)
        rate.add(blocks, seconds)
        self._overall.add(blocks, seconds)

    def report(self, block_bytes: int, block_size: int) -> pb.Load:
        """The fields of a load report that describe transfer speed."""
        block_s = self.block_s or block_bytes / _GUESSED_BYTES_S
        received = {
            transport: pb.Received(size_bytes=rate.total_blocks * block_bytes, bytes_s=block_bytes / rate.block_s)
            for transport, rate in self._by_transport.items()
            if rate.block_s
        }
        return pb.Load(
            transfer_s=block_s / block_size,
            received=received,
            received_bytes_s=block_bytes / self.block_s if self.block_s else 0,
        )
