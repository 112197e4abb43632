"""A worker of several processes: how they start, meet, and end together."""
