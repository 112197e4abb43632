"""The command line, the launcher, and the assembly of a worker process."""
