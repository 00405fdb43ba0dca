"""What Hugging Face calls our keys and weights. Import and export both read it, so they cannot disagree. No JAX.

catalogue.py has a mapping for each of their classes, made of the links in links.py.
"""
