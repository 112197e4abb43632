"""KV between two processes of one host, through memory that both have mapped: CUDA IPC, or shared memory on a CPU."""
