"""The transports that carry KV bytes: TCP, UCX, NCCL and same-host IPC."""
