"""Decides which tokens of which requests each step computes."""
