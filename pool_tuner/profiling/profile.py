"""A profile: what one worker and its link take for a piece of work, and the file that keeps it."""

import json
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from serving_core.cost_model.capacity import StepWork
from serving_core.errors import SetupError
from serving_core.sharding import ParallelConfig

VERSION = 1

Seconds = Annotated[float, Field(ge=0, le=3600)]
Count = Annotated[int, Field(ge=1, le=1 << 24)]
Points = Annotated[tuple[tuple[Annotated[float, Field(ge=0, le=1 << 24)], Seconds], ...], Field(min_length=2)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


class Curve:
    """Straight lines through points, and on beyond the last."""

    def __init__(self, points: Points) -> None:
        self._points, self._starts = points, [x for x, _ in points[1:-1]]

    def __call__(self, x: float) -> float:
        index = bisect_right(self._starts, x)
        (x0, y0), (x1, y1) = self._points[index], self._points[index + 1]
        return y0 + (y1 - y0) * (x - x0) / (x1 - x0)


class StepModel(_Record):
    """A step's time is the sum of four parts. The first two are flat while reading the weights is the limit."""

    by_tokens: Points  # (tokens, seconds)
    by_draws: Points  # (sampled tokens, seconds): the output layer, sampling, and streaming
    pair_s: Seconds
    key_s: Seconds

    @field_validator("by_tokens", "by_draws")
    @classmethod
    def _rising(cls, points: Points) -> Points:
        if points[0][0] or any(a[0] >= b[0] or a[1] > b[1] for a, b in pairwise(points)):
            raise ValueError("the counts must start at 0 and rise, and the times must not fall")
        return points

    @cached_property
    def _curves(self) -> tuple[Curve, Curve]:
        return Curve(self.by_tokens), Curve(self.by_draws)

    def of(self, work: StepWork) -> float:
        (by_tokens, by_draws), (tokens, pairs, keys, draws) = self._curves, work
        return max(1e-6, by_tokens(tokens) + by_draws(draws) + self.pair_s * pairs + self.key_s * keys)


class Overheads(_Record):
    request_s: Seconds  # of a TTFT, outside any step or queue...
    prompt_token_s: Seconds  # ...and this for each token
    split_s: Seconds  # more, where the prompt goes to a prefill worker
    handoff_s: Seconds  # from the last byte to the request's being ready to decode
    transfer_s: Seconds  # a token's KV


class Crowding(_Record):
    """The share by which a step is longer while the other workers are busy too, as they share memory and cores."""

    prompts: Annotated[float, Field(ge=0, le=100)] = 0.0  # a step with any prompt token
    decodes: Annotated[float, Field(ge=0, le=100)] = 0.0

    def factor(self, work: StepWork, busy: float = 1.0) -> float:
        """`busy`: the share of the others that are."""
        return 1 + busy * (self.prompts if work.prefill_qk_pairs else self.decodes)


class Sizes(_Record):
    """A worker's, as it was profiled."""

    max_model_len: Count
    block_size: Count
    blocks: Count
    block_bytes: Annotated[int, Field(ge=1)]
    batch_tokens: Count
    batch_size: Count
    mixed_tokens: Count  # of a prefill or decode worker
    waiting: Count
    hold_s: Annotated[float, Field(gt=0)]

    @property
    def max_request_tokens(self) -> int:
        return min(self.max_model_len, self.blocks * self.block_size + 1)


class Profile(_Record):
    format: Literal["baton-profile"] = "baton-profile"
    version: Literal[1] = 1
    model: str
    device: str  # "cpu", or the GPU's name
    threads: Count  # of a rank
    tp: Annotated[int, Field(ge=1, le=256)] = 1
    pp: Annotated[int, Field(ge=1, le=256)] = 1  # `step` is the time through all stages
    transport: str
    settings: dict[str, str | int | float] = {}  # of the engine, where they were not the defaults
    sizes: Sizes
    step: StepModel
    overheads: Overheads
    crowding: Crowding = Crowding()
    fit_error: Annotated[float, Field(ge=0)] = 0.0  # the mean relative error of `step`, over the kinds of step timed

    others: tuple["Profile", ...] = ()  # the same model and hardware, at other degrees

    @property
    def degree(self) -> ParallelConfig:
        return ParallelConfig(self.tp, self.pp)

    @property
    def degrees(self) -> list[ParallelConfig]:
        return [each.degree for each in (self, *self.others)]

    def at(self, degree: ParallelConfig | None) -> "Profile":
        """None is its own."""
        for each in (self, *self.others):
            if degree in (None, each.degree):
                return each
        known = " and ".join(f"--tp {each.tp} --pp {each.pp}" for each in self.degrees)
        raise SetupError(f"The profile has only {known}. Give `baton profile` the degrees that you want to simulate.")

    def changed(self, change: Callable[["Profile"], dict[str, Any]]) -> "Profile":
        """At every degree."""
        others = tuple(each.model_copy(update=change(each)) for each in self.others)
        return self.model_copy(update=change(self) | {"others": others})

    def describe(self) -> str:
        threads = f"{self.threads} CPU thread{'s' * (self.threads > 1)}"
        unit = (
            "worker"
            if self.degrees == [ParallelConfig()]
            else f"rank (TP {self.tp}, PP {self.pp}{', unless said' * bool(self.others)})"
        )
        return f"{self.model} on {threads if self.device == 'cpu' else self.device} a {unit}"

    def with_link(self, gigabits_s: float) -> "Profile":
        """As if KV crossed a network of that speed, where that is slower than the link that was timed."""
        wire_s = 8 * self.sizes.block_bytes / self.sizes.block_size / (gigabits_s * 1e9)

        def slowed(each: Profile) -> dict[str, Any]:
            return {
                "overheads": each.overheads.model_copy(update={"transfer_s": max(wire_s, each.overheads.transfer_s)})
            }

        return self.changed(slowed)


def read_profile(path: Path) -> Profile:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read the profile {str(path)!r}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"The profile {str(path)!r} is not JSON ({error}). Make one with `baton profile`.") from None
    if not isinstance(document, dict) or document.get("format") != "baton-profile":
        raise SetupError(f"{str(path)!r} is not a profile. Make one with `baton profile`.")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise SetupError(
            f"The profile {str(path)!r} has version {version}, and this Baton reads {VERSION}. Upgrade it."
        )
    try:
        return Profile.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise SetupError(f"The profile {str(path)!r} is wrong at {place!r}: {first['msg']}.") from None
