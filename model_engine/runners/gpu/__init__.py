"""Runs steps on a GPU, asynchronously from the host. In tests, the CPU can stand in for the GPU."""
