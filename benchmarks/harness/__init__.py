"""What several benchmarks share: starting servers, and keeping figures in a file."""
