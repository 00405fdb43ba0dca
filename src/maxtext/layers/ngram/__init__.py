"""Hashed n-gram embeddings, which Qwen3.8-Flash-Next adds to the residual streams of some layers."""
