"""Shows a run's status, and makes it save or stop. Nothing here imports JAX."""
