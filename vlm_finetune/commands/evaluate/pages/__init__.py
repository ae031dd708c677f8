"""Draws an evaluation or a comparison as one HTML file that needs no network."""
