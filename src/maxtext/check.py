"""`python -m maxtext.check`."""
