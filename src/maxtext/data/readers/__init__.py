"""Reads documents and token ids, with one module for each file format."""
