"""Decides which item of which data source comes next."""
