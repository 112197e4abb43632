"""The sending end of the hand-off."""
