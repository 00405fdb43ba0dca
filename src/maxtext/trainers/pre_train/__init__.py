"""The pretraining commands."""
