"""The tokenizer, the chat template and the stop ids of an export."""
