"""KV bookkeeping: block hashes, the block pool with its prefix cache, and offloading."""
