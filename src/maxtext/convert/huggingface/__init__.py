"""Imports and exports Hugging Face models: their config.json, weights and tokenizer."""
