"""Self-attention, grouped-query or latent, over the whole sequence (G) or a sliding window (L)."""
