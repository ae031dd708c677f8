"""Results as one HTML file, with nothing to fetch."""
