"""Turns a run's statistics into records, and writes them to the console, files and services."""
