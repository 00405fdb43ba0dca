"""Reads, tokenizes, packs and mixes data into batches."""
