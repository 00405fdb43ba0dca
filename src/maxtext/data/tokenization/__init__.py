"""Tokenizers, and the shards of token ids that prepare_data writes."""
