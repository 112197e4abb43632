"""Workloads, the load generator, profiles, the simulator, and the search for the best layout."""
