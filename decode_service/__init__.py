"""The receiving end of the hand-off, and the token stream to the proxy."""
