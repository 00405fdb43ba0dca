"""What `maxtext control` does. No JAX."""
