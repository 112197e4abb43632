"""The kernel interface that the model is written over, and its back ends."""
