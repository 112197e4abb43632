from kv_transfer.transports.trailer import trailers
from serving_core.fingerprint import PROTOCOL
from serving_core.kv.block_hash import BlockHasher


def test_hashes_that_both_workers_derive_change_only_with_the_protocol():
    """Workers that disagree on these would pair, and then fail every transfer.

    If this fails, raise PROTOCOL before you record the new values.
    """
    trailer = next(trailers(bytes(16)))
    (block_hash,) = BlockHasher(b"m", "t", 2).full_block_hashes([1, 2], 2)

    assert (PROTOCOL, trailer.hex(), block_hash[:8].hex()) == ("6", "9ba0aac4f5b8a888", "be7845935a8d980e")
