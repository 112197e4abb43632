"""How a model and its KV are divided among a worker's ranks.

Layers are divided into pipeline stages, and within a stage the heads into tensor-parallel ranks.
"""

from dataclasses import dataclass

from serving_core.errors import SetupError


@dataclass(frozen=True)
class ParallelConfig:
    """A worker's degrees of tensor and pipeline parallelism."""

    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def check(self, layers: int, heads: int, kv_heads: int) -> None:
        """Raise `SetupError` unless a model of this shape can be divided so.

        With fewer KV heads than ranks, each KV head is replicated on several ranks.
        """
        fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
        if self.tp not in fitting:
            raise SetupError(
                f"Tensor parallelism of {self.tp} does not divide this model's {heads} heads and {kv_heads} KV heads. "
                f"These degrees do: {', '.join(map(str, fitting))}."
            )
        if self.pp > layers:
            raise SetupError(f"Pipeline parallelism of {self.pp} is more than this model's layers. Use 1 to {layers}.")


@dataclass(frozen=True)
class KVSlice:
    """Some layers and KV heads of every block."""

    layers: range
    heads: range

    def __bool__(self) -> bool:
        return bool(self.layers and self.heads)

    def __and__(self, other: "KVSlice") -> "KVSlice":
        return KVSlice(_overlap(self.layers, other.layers), _overlap(self.heads, other.heads))

    def within(self, whole: "KVSlice") -> "KVSlice | None":
        """This slice as indexed by a rank that keeps only `whole`. None if it is all of `whole`."""
        if self == whole:
            return None
        return KVSlice(_relative_to(self.layers, whole.layers), _relative_to(self.heads, whole.heads))


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model.

    Rank 0 has the scheduler, so it is in the last stage, where tokens are sampled.
    """

    parallel_config: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.parallel_config.pp - 1 - self.rank // self.parallel_config.tp

    @property
    def tp_rank(self) -> int:
        """Its rank within its stage."""
        return self.rank % self.parallel_config.tp

    @property
    def is_last(self) -> bool:
        return self.stage == self.parallel_config.pp - 1

    def range_of(self, width: int) -> range:
        """Its part of a dimension that tensor parallelism divides."""
        return _share(width, self.tp_rank, self.parallel_config.tp)

    def kv_slice(self, layers: int, kv_heads: int) -> KVSlice:
        """The layers and KV heads that it keeps. That is at least one head."""
        own_layers = _share(layers, self.stage, self.parallel_config.pp)
        heads = self.range_of(kv_heads)
        return KVSlice(own_layers, range(heads.start, max(heads.stop, heads.start + 1)))


def _share(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _relative_to(part: range, whole: range) -> range:
    return range(part.start - whole.start, part.stop - whole.start)
