"""Gated residual streams, as in Qwen3.8-Flash-Next."""
