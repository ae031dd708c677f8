"""The base model against the tuned one."""
