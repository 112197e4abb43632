"""The search for the layout with the most goodput, and what is said of its result."""
