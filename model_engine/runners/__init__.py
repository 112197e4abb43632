"""A runner turns one scheduled step into sampled tokens, on a CPU or a GPU."""
