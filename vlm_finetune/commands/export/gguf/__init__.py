"""GGUF files for llama.cpp, which its own converter writes and its own server checks."""
