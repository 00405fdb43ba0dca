"""One folder for each kind of part that a layer can have. It holds all that is known of that kind.

keys.py has its keys, their checks and what they mean. spec.py has its table of weights and its costs. Neither loads
JAX. module.py has the forward pass.
"""
