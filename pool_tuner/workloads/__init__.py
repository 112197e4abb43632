"""Workloads: made from a few numbers, or read from a trace."""
