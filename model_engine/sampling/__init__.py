"""Picks tokens from logits."""
