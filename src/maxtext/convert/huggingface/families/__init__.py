"""Hugging Face's names for our config keys and weights. Import and export both use them, so they cannot disagree.

catalogue.py has a `Family` for each Hugging Face class, made of the links in links.py. Nothing here imports JAX.
"""
