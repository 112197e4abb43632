"""The pieces of benchmarks/gpu_race.py."""
