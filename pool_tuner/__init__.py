"""The place for workloads, load generation and sizing. It has no code yet."""
