"""How a model and its KV are divided among a worker's ranks: by layer into stages, and within a stage by head."""

from dataclasses import dataclass

from serving_core.errors import SetupError


@dataclass(frozen=True)
class ParallelConfig:
    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    def check(self, layers: int, heads: int, kv_heads: int) -> None:
        """With fewer KV heads than ranks, each is kept by several."""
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
    """A part of every block."""

    layers: range
    heads: range

    def __bool__(self) -> bool:
        return bool(self.layers and self.heads)

    def __and__(self, other: "KVSlice") -> "KVSlice":
        pairs = (self.layers, other.layers), (self.heads, other.heads)
        return KVSlice(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def within(self, whole: "KVSlice") -> "KVSlice | None":
        """As one who keeps only `whole` counts it. None if it is all of that."""
        pairs = (self.layers, whole.layers.start), (self.heads, whole.heads.start)
        return None if self == whole else KVSlice(*(range(own.start - start, own.stop - start) for own, start in pairs))


@dataclass(frozen=True)
class Shard:
    """One rank's. Rank 0 has the scheduler, so it is in the last stage, where tokens are sampled."""

    parallel_config: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.parallel_config.pp - 1 - self.rank // self.parallel_config.tp

    @property
    def tp_rank(self) -> int:
        """Its place within its stage."""
        return self.rank % self.parallel_config.tp

    @property
    def is_last(self) -> bool:
        return self.stage == self.parallel_config.pp - 1

    def range_of(self, width: int) -> range:
        return _share(width, self.tp_rank, self.parallel_config.tp)

    def kv_slice(self, layers: int, kv_heads: int) -> KVSlice:
        heads = self.range_of(kv_heads)
        return KVSlice(
            _share(layers, self.stage, self.parallel_config.pp), range(heads.start, max(heads.stop, heads.start + 1))
        )


def _share(total: int, index: int, count: int) -> range:
    return range(total * index // count, total * (index + 1) // count)
