"""Loading, LoRA, and what differs between model families."""
