"""Finds the cores, GPUs and memory that a process may use, and divides them among workers."""
