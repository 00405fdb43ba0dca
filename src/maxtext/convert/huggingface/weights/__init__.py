"""Reads and writes a model's safetensors files."""
