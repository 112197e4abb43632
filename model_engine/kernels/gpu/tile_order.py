"""The order in which the programs of a matrix product take its tiles."""

import triton
import triton.language as tl

# So many tiles of rows go through the columns together, so that their inputs stay in L2.
_GROUP_ROW_TILES = tl.constexpr(8)


@triton.jit
def tile_of_program(row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tensor:
    """This program's tile of rows, and its tile of columns."""
    programs_per_group = _GROUP_ROW_TILES * column_tiles
    first_row_tile = tl.program_id(0) // programs_per_group * _GROUP_ROW_TILES
    group_rows = tl.minimum(row_tiles - first_row_tile, _GROUP_ROW_TILES)
    index_in_group = tl.program_id(0) % programs_per_group
    return first_row_tile + index_in_group % group_rows, index_in_group // group_rows
