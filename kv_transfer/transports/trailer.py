"""The end of a staging buffer. It is new for each part, so it shows that this very part came, and came whole."""

from collections.abc import Iterator
from itertools import count

from kv_transfer.transports.base import TRAILER_BYTES, TransferError
from serving_core.kv.block_hash import hash_fields


def trailers(transfer_id: bytes) -> Iterator[bytes]:
    """One for each part of a transfer, the same at both ends."""
    return (hash_fields(transfer=transfer_id, piece=b"%d" % piece)[:TRAILER_BYTES] for piece in count())


def check_trailer(found: bytes, trailer: bytes) -> None:
    if found != trailer:
        raise TransferError("a piece came short")
