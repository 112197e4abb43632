"""Model configs and forward passes."""
