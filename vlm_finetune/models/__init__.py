"""Loads models, adds LoRA adapters to them, and describes what differs between model families."""
