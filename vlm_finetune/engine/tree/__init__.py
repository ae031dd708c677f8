"""Packs a batch's rows into a prefix tree, so that shared tokens are computed once, and runs attention over it."""
