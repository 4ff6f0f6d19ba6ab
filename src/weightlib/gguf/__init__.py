"""GGUF, as a plugin: a container for its files, and a quantization format for its blocks."""
