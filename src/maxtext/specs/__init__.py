"""What a config means: shapes, counts, layouts and tuning. Nothing here imports JAX."""
