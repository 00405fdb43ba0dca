"""Gemma's per-layer embeddings: each token has a small vector for every layer, which gates a sublayer there."""
