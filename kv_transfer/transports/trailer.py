"""The last bytes of a staging buffer.

They differ for each part, so they show that this very part has arrived, and all of it.
"""

from collections.abc import Iterator
from itertools import count

from kv_transfer.transports.base import TRAILER_BYTES, TransferError
from serving_core.kv.block_hash import hash_fields


def trailers(transfer_id: bytes) -> Iterator[bytes]:
    """One for each part of a transfer, the same at both ends."""
    return (hash_fields(transfer=transfer_id, part=b"%d" % part)[:TRAILER_BYTES] for part in count())


def check_trailer(found: bytes, trailer: bytes) -> None:
    if found != trailer:
        raise TransferError("a part came short")
