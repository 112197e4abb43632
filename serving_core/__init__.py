"""Requests, block keys, the block pool, the scheduler, messages and the directory. No torch."""
