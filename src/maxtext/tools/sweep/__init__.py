"""Trains a grid of settings, and ranks its results."""
