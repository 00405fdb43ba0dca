"""Grouped-query self-attention, over the whole row (G) or a sliding window (L)."""
