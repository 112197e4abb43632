"""Makes a profile from a running cluster, so that its times include all that serving adds to the model's."""
