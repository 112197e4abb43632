"""Groups the rows of a batch by adapter, so that a kernel reads an adapter's weights once for several rows.

A *tile* is an adapter's slot, and then `TILE_ROWS` rows of the batch, padded with `NO_ROW`. A tile of
`BASE_SLOT` is unused, and so are all after it. With slots 2, 0, 2 and 1 for four rows, the tiles are

    [2, 0, 2, -1, ...], [1, 3, -1, ...], [0, ...]
"""

from collections import defaultdict

from serving_core.adapters.slots import BASE_SLOT
from serving_core.scheduling.step import Step

TILE_ROWS = 16
TILE_WIDTH = 1 + TILE_ROWS
NO_ROW = -1


def most_tiles(rows: int, num_slots: int) -> int:
    """The most tiles that so many rows can need. Each adapter may leave one partly empty."""
    return min(rows, rows // TILE_ROWS + num_slots)


def adapter_tiles_shape(max_rows: int, num_slots: int) -> tuple[int, int]:
    """The shape of a batch's buffer, whose last tile is always unused."""
    num_tiles = most_tiles(max_rows, num_slots) + 1 if num_slots else 0
    return num_tiles, TILE_WIDTH


def tiles_of(step: Step) -> list[int]:
    """The tiles that are in use, end to end."""
    rows_by_slot = defaultdict[int, list[int]](list)
    for row, request in enumerate(step.decodes.requests):
        rows_by_slot[request.adapter_slot].append(row)
    start = len(step.decodes)
    for chunk in step.chunks:
        end = start + len(chunk.tokens)
        rows_by_slot[chunk.request.adapter_slot] += range(start, end)
        start = end
    rows_by_slot.pop(BASE_SLOT, None)

    tiles = []
    for slot, rows in rows_by_slot.items():
        rows += [NO_ROW] * (-len(rows) % TILE_ROWS)
        for first in range(0, len(rows), TILE_ROWS):
            tiles += [slot, *rows[first : first + TILE_ROWS]]
    return tiles
