"""Contains faster implementations of single layers.

Each is optional, and is checked against the stock layer before use.
"""
