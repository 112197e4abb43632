"""Metrics, request statistics, the bottleneck verdict and the status page."""
