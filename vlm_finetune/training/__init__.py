"""The Lightning loop, and a whole run around it."""
