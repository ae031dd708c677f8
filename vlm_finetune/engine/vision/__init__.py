"""Image features, computed once and stored."""
