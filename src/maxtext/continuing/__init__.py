"""How a job goes on from a checkpoint: its length, and its place in the data. No JAX is loaded."""
