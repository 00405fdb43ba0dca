"""Opens tokenizers, and writes the shards of token ids that prepare_data makes."""
