"""Training a grid of settings, and what its results say."""
