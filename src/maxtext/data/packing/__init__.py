"""Packs tokenized documents into sequences."""
