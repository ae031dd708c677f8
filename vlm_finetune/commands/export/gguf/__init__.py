"""Exports GGUF files for llama.cpp. Its own converter writes them, and its own server checks them."""
