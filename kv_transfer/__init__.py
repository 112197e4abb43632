"""Serving and fetching KV blocks between any two workers, and the transports that carry them."""
