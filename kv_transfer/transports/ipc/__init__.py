"""KV between two processes of one host, through CUDA IPC or, on a CPU, shared memory."""
