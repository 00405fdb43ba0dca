"""Self-attention, grouped-query or latent, over the whole row (G) or a sliding window (L)."""
