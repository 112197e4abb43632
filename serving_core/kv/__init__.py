"""KV bookkeeping, with no bytes.

block_hash.py names blocks, block_pool.py allocates, caches and evicts them, and offload_pool.py
keeps evicted ones in an offload store.
"""
