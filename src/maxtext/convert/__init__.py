"""Reads and writes the models of other programs."""
