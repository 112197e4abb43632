"""Which workers are alive and which blocks they hold. Workers report; each proxy keeps a mirror."""
