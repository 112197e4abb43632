"""One model across several processes."""
