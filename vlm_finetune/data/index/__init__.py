"""The scan of a dataset, and its index on disk."""
