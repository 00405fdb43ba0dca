"""Attention over the blocks of tokens that an indexer chooses, as in Qwen3.8-Flash-Next."""
