"""The tokenizer of an export."""
