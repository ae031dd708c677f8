"""Writes and opens run folders: their checkpoints, their result, its model card, and their record of the inputs."""
