"""Number formats narrower than 16 bits, and the checkpoints that store weights in them."""
