"""The training step and the programs around it."""
