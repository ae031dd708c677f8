"""A saved run, answering."""
