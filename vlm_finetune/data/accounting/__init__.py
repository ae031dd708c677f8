"""Finds the files and columns that were not read, and that would change what a run learns.

These are rules and not readers. They stop a run on any format that is only half understood.
"""
