"""`baton doctor`, which checks a machine or a running cluster."""
