"""The ids by which a trace says which prompts share a prefix."""

import re
from collections.abc import Sequence

from pool_tuner.workloads.traces.columns import Column

HASH_BLOCK_TOKENS = 512

_ID = r"(-?[0-9]{1,40}+)(?:\.0+)?"
_IDS = rf"\s*+(?:{_ID}(?:[\s,;|]++{_ID})*+)?[\s,]*+"
_CELL = re.compile(rf"\[{_IDS}\]|\({_IDS}\)|{_IDS}|null")


def read_hash_ids(column: Column, input_lens: Sequence[int]) -> list[tuple[int, ...]]:
    rows = []
    for (line, cell), input_len in zip(column, input_lens, strict=True):
        if not _CELL.fullmatch(cell.strip()):
            raise column.problem(line, cell, "is not a list of whole numbers. Write it as [0, 1, 2], or leave it out.")
        ids = tuple(map(int, re.findall(_ID, cell)))
        # Fewer ids describe a prefix, and one more may be a block of output. Yet more mean smaller blocks.
        blocks = -(-input_len // HASH_BLOCK_TOKENS)
        if input_len and len(ids) > blocks + 1:
            raise column.problem(
                line,
                cell,
                f"has {len(ids)} ids for {input_len} tokens, which are {blocks} block(s) of {HASH_BLOCK_TOKENS}. "
                "Give one id a block of that size, or remove the column.",
            )
        rows.append(ids)
    return rows
