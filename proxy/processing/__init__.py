"""Text to tokens and tokens to text. Nothing here knows a wire format."""
