"""KV over two-rank process groups: NCCL between GPUs, and the same code on Gloo between CPUs."""
