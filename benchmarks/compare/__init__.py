"""The CPU comparison: Baton, vLLM and llama.cpp take the same workloads in turns."""
