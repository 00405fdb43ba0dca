"""DeepSeek sparse attention (use_indexer): latent attention over the tokens that an indexer chooses for each query."""
