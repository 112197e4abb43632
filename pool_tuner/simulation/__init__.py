"""A cluster in discrete events. The scheduler, block pool, admission, index, router and rebalancer are Baton's own."""
