"""Numba kernels with explicit vectors, compiled for the host CPU.

Every output is summed in one fixed order that depends on nothing but its own inputs: not on the other rows, the tile,
the thread count or the vector width. That is what makes a request's logprobs the same bits on every route.
"""
