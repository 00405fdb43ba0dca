"""Scores a model on held-out data, perplexity sets and tasks, and generates text from it."""
