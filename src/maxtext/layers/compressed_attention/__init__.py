"""DeepSeek V4's attention: a sliding window of tokens, and entries that each compress a block of earlier tokens."""
