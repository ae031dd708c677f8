"""Draws the small datasets that the shipped recipes train on."""
