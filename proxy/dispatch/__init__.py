"""Sends a request to the workers, and sends it again if one of them fails."""
