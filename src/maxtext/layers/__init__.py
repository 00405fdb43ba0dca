"""The contract of a layer's parts, and one folder for each built-in kind of part.

In each folder, keys.py has the config keys and their checks, and spec.py has the `Part`: its weights, costs, cache and
choice of kernel. Neither imports JAX. forward.py computes the part, and check.py tries its kernels on the device.
"""
