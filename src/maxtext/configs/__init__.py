"""From YAML files, arguments and the environment to one frozen config. Nothing here imports JAX."""
