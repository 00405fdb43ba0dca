"""Lets people watch and steer a run: its status, requests to it, and its alerts. No JAX."""
