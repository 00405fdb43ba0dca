"""Reads and writes a model's safetensors files, and the config.json that goes with them."""
