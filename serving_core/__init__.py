"""What proxies and workers share: requests, KV bookkeeping, the scheduler, RPC and the directory.

Nothing here imports torch.
"""
