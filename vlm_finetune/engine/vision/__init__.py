"""Computes each image's features once, and stores them on disk for later steps and runs."""
