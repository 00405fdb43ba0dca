"""Makes the checks of `train` for `plan` and `launch`, before the job has a machine. No JAX is loaded."""
