"""Logs, traces and metrics, for proxies and workers alike."""
