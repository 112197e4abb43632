"""Which workers live and which blocks they hold: workers report, and each proxy keeps a mirror."""
