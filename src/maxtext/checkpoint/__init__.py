"""Saves, finds, verifies, migrates and restores checkpoints."""
