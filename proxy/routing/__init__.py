"""Chooses the workers for a request, and the size of each pool."""
