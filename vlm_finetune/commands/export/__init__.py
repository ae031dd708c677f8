"""Implements the `export` command, which merges a run into weights for transformers or for llama.cpp."""
