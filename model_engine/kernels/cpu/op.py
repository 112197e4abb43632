"""A kernel call as a plain record, so that a whole pass is an array that compiled code can walk."""

from typing import Any

import numpy as np

EMBED, RMS_NORM, LINEAR, ROPE_AND_STORE, ATTEND, ADD, NORM_HEADS, DRAW, ROUND = range(9)
CHOOSE, SORT, SPREAD, COMBINE = range(9, 13)  # in a mixture of experts

Op = Any  # one record of OP; a field that its kind does not use is 0

OP = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            "part",  # which of the passes that run together it is from. Each has its own number of rows.
            "x",  # address of the input, [rows, depth]
            "depth",
            "out",  # address of the output, [rows, width]
            "width",
            "weight",  # address of a packed matrix, a norm's weights or the RoPE table
            "bias",
            "scales",  # address of an int8 matrix's, one for each output
            "picks",  # address of the rows of x to read
            "stored_as",  # of the matrix, or of the cache
            "item_bytes",
            "gated",
            "gelu",
            "add",
            "experts",
            "chosen",  # experts for each row
            "renormalised",
            "ends",  # address of the end of each expert's rows
            "window",  # 0: none
            "keys",  # addresses of this layer's keys and values in block 0
            "values",
            "block_bytes",
            "head_bytes",  # of one head's keys or values in a block, with their scales
            "block_size",
            "kv_heads",
            "group",  # query heads for each KV head
            "head_dim",
            "positions",  # addresses of the batch's buffers
            "seq_index",
            "block_tables",
            "table_width",
        )
    ]
    + [("eps", np.float32), ("scale", np.float32)],
    align=True,
)
