"""`maxtext grow`, which makes a larger model that computes the same function."""
