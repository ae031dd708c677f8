"""W&B, the Hub and NeMo."""
