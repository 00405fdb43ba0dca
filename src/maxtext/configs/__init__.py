"""Builds one frozen config from YAML files, arguments and the environment. Nothing here imports JAX."""
