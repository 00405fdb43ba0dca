"""A JAX trainer for language models that takes MaxText's command line. docs/architecture.md is the map."""
