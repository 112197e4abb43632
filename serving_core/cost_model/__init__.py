"""Predicts a step's time, and the load that a worker can sustain."""
