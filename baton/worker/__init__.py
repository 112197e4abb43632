"""Builds and runs one worker process."""
