"""What `check` finds out about the data and the run, without loading weights."""
