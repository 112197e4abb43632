"""The search for the layout with the most goodput, and the explanation of its result."""
