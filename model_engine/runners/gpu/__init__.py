"""Runs steps on a device that works behind the host: a GPU, or a CPU that stands in for one."""
