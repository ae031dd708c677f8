"""A saved run, in another format."""
