"""What proxies and workers alike tell of themselves: logs, traces and metrics."""
