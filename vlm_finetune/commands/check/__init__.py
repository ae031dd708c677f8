"""`check` and the plan: what is known about the data and the run without loading weights."""
