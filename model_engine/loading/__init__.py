"""Finds a checkpoint, reads it, and packs its weights for the kernels."""
