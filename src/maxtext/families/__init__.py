"""What Hugging Face calls our keys and weights. No JAX."""
