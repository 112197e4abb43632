"""A worker of several processes: how they start, connect to each other, and end together."""
