"""Mamba-2 (the letter M): a state space model whose state decays as a whole in each head."""
