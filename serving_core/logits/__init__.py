"""What changes a request's logits before sampling: penalties, biases and grammars."""
