"""What sparse, block-sparse and compressed attention share: an indexer that chooses what each query sees."""
