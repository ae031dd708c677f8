"""The LightningModule, strategies, checkpoints and callbacks."""
