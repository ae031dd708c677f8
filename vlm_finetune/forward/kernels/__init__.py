"""Optional faster layers."""
