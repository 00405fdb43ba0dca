"""The refusals of `train`, made for `plan` and `launch` before the job has a machine. No JAX is loaded."""
